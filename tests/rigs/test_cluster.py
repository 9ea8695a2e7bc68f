"""A real Ray cluster and a real torchrun, each with a worker killed mid-run. Their servers need the rig's namespace."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mobilefit.networks.checkpoint import load_checkpoint

MOBILEFIT = [sys.executable, "-m", "mobilefit"]
TRAIN_WITH_FREQUENT_CHECKPOINTS = """
import functools, os, pathlib
from mobilefit.cli import main
from mobilefit.training import resumable
resumable.train_resumably = functools.partial(resumable.train_resumably, save_interval_s=0.2)
pathlib.Path("pid" + os.environ["RANK"]).write_text(str(os.getpid()))
main()
"""


@pytest.fixture(autouse=True)
def single_thread_environment(monkeypatch):
    """One thread fixes the order of floating-point sums, so results can be compared bit for bit."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the run ended before its worker could be killed"
        time.sleep(0.02)


def test_ray_matches_local_result_after_node_failure(tiny_checkpoint, image_directory):
    import ray
    from ray.cluster_utils import Cluster

    command = [
        *MOBILEFIT,
        "fit",
        tiny_checkpoint,
        "--target",
        "pixel1",
        "--target",
        "pixel3",
        "--data",
        image_directory,
    ]
    command += ["--speedup", "1.5", "--max-drop", "30", "--fast", "--epochs", "1"]
    node_options = {"node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node_options})
    try:
        failing_node, _ = (cluster.add_node(num_cpus=1, **node_options) for _ in range(2))
        ray.init(cluster.address)
        with subprocess.Popen([*command, "--ray", cluster.address, "--out", "distributed"]) as process:
            wait_until(lambda: not ray.available_resources().get("CPU"), process)
            cluster.remove_node(failing_node, allow_graceful=False)
        assert process.returncode == 0
    finally:
        ray.shutdown()
        cluster.shutdown()
    subprocess.run([*command, "--out", "local"], check=True)
    for target in ("pixel1", "pixel3"):
        model_path = Path(target, "model.tflite")
        assert ("distributed" / model_path).read_bytes() == ("local" / model_path).read_bytes()


def test_unreachable_ray_address_reports_error(tiny_checkpoint, image_directory):
    command = [
        *MOBILEFIT,
        "fit",
        tiny_checkpoint,
        "--target",
        "pixel1",
        "--data",
        image_directory,
        "--ray",
        "127.0.0.1:9",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Error: Cannot join a Ray cluster at 127.0.0.1:9" in result.stderr


def test_torchrun_resumes_to_same_weights_after_worker_is_killed(tiny_checkpoint, image_directory):
    Path("train.py").write_text(TRAIN_WITH_FREQUENT_CHECKPOINTS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command = [*torchrun, "--master-addr=127.0.0.1", "train.py", "train", tiny_checkpoint]
    command += ["--data", image_directory, "--epochs=5"]
    result = json.loads(subprocess.check_output([*command, "--json", "--out", "uninterrupted.safetensors"]))
    assert result["processes"] == 2
    assert result["top1"] > 90
    with subprocess.Popen([*command, "--out", "resumed.safetensors"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Training:"))
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert "Resuming" in process.stderr.read()
    assert process.returncode == 0
    expected, actual = (load_checkpoint(Path(f"{name}.safetensors")).graph for name in ("uninterrupted", "resumed"))
    for node in expected.nodes:
        for role, weight in node.weights.items():
            assert actual[node.name].weights[role] == pytest.approx(weight, rel=1e-4, abs=1e-6)
