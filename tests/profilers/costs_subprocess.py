"""The child processes of test_costs.py. The argument is `profile`, `profile-and-exit` or `list-imports`."""

import os
import sys

from mobilefit.networks.zoo import ZOO
from mobilefit.profilers import costs
from mobilefit.profilers.tables import profiling
from mobilefit.profilers.tables.table import save_table
from mobilefit.profilers.targets import find_target


def print_heavy_imports():
    for precision in "int8", "float32":
        print(costs.load_cost_model(find_target("pixel1"), "tflite", precision).source)
    print(sorted({"scipy", "sklearn", "torch", "onnx"} & set(sys.modules)))


def profile_host():
    config = profiling.ProfilingConfig(
        network_plan=profiling.SamplingPlan(network_count=0, stack_count=0, variant_count=24),
        batch_size=8,
        min_percent_repeated=0,
        max_outlier_retimings=1,
    )
    graph = ZOO["mobilenet_v3_small"].architecture.scale_width(0.35).build(64, 5)
    print(costs.profile_target(find_target("host"), "tflite", "float32", [graph], config=config).device_runs)


def save_table_and_exit(table, path):
    save_table(table, path)
    os._exit(9)


if __name__ == "__main__":
    if sys.argv[1] == "profile-and-exit":
        profiling.save_table = save_table_and_exit
    if sys.argv[1] == "list-imports":
        print_heavy_imports()
    else:
        profile_host()
