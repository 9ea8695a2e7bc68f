"""Passes a ProfilingConfig to tables that are built through the API or the CLI, which have no parameter for it."""

from mobilefit.profilers import costs
from mobilefit.profilers.tables.profiling import ProfilingConfig, build_table


def use_profiling_config(monkeypatch, config: ProfilingConfig):
    def build_table_with_config(device, target, lowering, graphs, path, _):
        return build_table(device, target, lowering, graphs, path, config)

    monkeypatch.setattr(costs, "build_table", build_table_with_config)
