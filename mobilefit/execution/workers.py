"""Executes expensive steps in this process or on a Ray cluster, with the same results."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Concatenate
from urllib.parse import urlsplit

from mobilefit.errors import Interface, MobilefitError, format_option, get_interface, use_interface
from mobilefit.progress import logger

# Small networks gain little from more threads, so a large machine runs several steps in parallel.
_CPUS_PER_STEP = 4
_MAX_RETRIES = 5
_MAX_PENDING_STEPS = 64
_CONNECT_TIMEOUT_S = 10


class Workers:
    """Runs steps sequentially in this process."""

    is_parallel = False

    def run_function[Shared, **P, Result](
        self, step: Callable[Concatenate[Shared, P], Result], shared: Shared, /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """Call the pure function `step`. `shared` is large, and is transferred once for all steps that take it."""
        return step(shared, *args, **kwargs)

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` to `items` in this process, which has the devices and files. It may call `run_function`."""
        return list(map(function, items))


class RayWorkers(Workers):
    is_parallel = True

    def __init__(self) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise MobilefitError("The Ray cluster has no node with a CPU. Start a worker first.")
        gpu_nodes = [node for node in nodes if node.get("GPU")]
        cpu_count = max(1, min(_CPUS_PER_STEP, *(node["CPU"] // node.get("GPU", 1) for node in gpu_nodes or nodes)))
        self._options = {"num_cpus": cpu_count, "num_gpus": int(bool(gpu_nodes)), "max_retries": _MAX_RETRIES}
        self._object_refs: dict[int, tuple[object, Any]] = {}
        logger.info(f"Working on {len(gpu_nodes or nodes)} Ray nodes")

    def run_function[Shared, **P, Result](
        self, step: Callable[Concatenate[Shared, P], Result], shared: Shared, /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        import ray

        if id(shared) not in self._object_refs:
            self._object_refs[id(shared)] = shared, ray.put(shared)
        remote_function, shared_ref = ray.remote(**self._options)(_run_remote_step), self._object_refs[id(shared)][1]
        try:
            result: Result = ray.get(remote_function.remote(get_interface(), step, shared_ref, *args, **kwargs))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise MobilefitError(
                f"The Ray cluster failed: {str(error).splitlines()[0]}\n"
                "Every node needs this version of mobilefit. The same command resumes the run."
            ) from error
        return result

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        pool = ThreadPoolExecutor(_MAX_PENDING_STEPS)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _run_remote_step(interface: Interface, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with use_interface(interface):
        return step(*args, **kwargs)


@contextmanager
def open_workers(address: str | None) -> Iterator[Workers]:
    """Workers on the Ray cluster at `address`, or local ones for None. Raises MobilefitError if it is unreachable."""
    if address is None:
        yield Workers()
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise MobilefitError(
            f'{format_option("ray")} needs Ray. Install it with: pip install "mobilefit[ray]"'
        ) from None
    if ray.is_initialized():
        yield RayWorkers()
        return
    try:
        # Ray itself would retry an unreachable address for many minutes.
        if (url := urlsplit(address if "://" in address else f"//{address}")).port:
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError) as error:
        raise MobilefitError(f"Cannot join a Ray cluster at {address}: {str(error).splitlines()[0]}") from error
    try:
        yield RayWorkers()
    finally:
        ray.shutdown()
