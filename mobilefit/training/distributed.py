"""Data-parallel training under torchrun."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

from mobilefit.training.torch_runtime import select_device


@dataclass(frozen=True)
class ProcessGroup:
    """The processes across which each batch is sharded."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def average_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace `tensors` in place by their means over all processes."""
        if self.size > 1 and tensors:
            bucket = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            dist.all_reduce(bucket)
            for tensor, mean in zip(tensors, torch.split(bucket, list(map(Tensor.numel, tensors))), strict=True):
                tensor.copy_(mean.view_as(tensor))

    def broadcast_value[T](self, value: T) -> T:
        """Return rank 0's `value` in every process."""
        objects = [value]
        if self.size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    if (device := select_device()).type == "cuda":
        torch.cuda.set_device(device)
    has_gpu_per_process = device.type == "cuda" and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    # A restarted job reuses the failed attempt's store, which holds stale addresses.
    store, rank, world_size = next(rendezvous("env://"))
    store = PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("nccl" if has_gpu_per_process else "gloo", store=store, rank=rank, world_size=world_size)
    try:
        yield ProcessGroup(rank, world_size)
    finally:
        dist.destroy_process_group()
