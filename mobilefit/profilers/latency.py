"""A latency with its source and uncertainty."""

from dataclasses import dataclass
from typing import Literal

from mobilefit.encoding import stored_as

LatencySource = Literal["measured", "table", "simulated", "compiler", "published"]


@stored_as(
    "NpuUsage", "accelerator system_config memory_mode clock_ghz vela_version cycles sram_bytes dram_bytes flash_bytes"
)
@dataclass(frozen=True)
class NpuUsage:
    """Vela's estimate for one compiled file."""

    accelerator: str
    system_config: str
    memory_mode: str
    clock_ghz: float
    vela_version: str
    cycles: int
    sram_bytes: int
    dram_bytes: int
    flash_bytes: int


@stored_as("Latency", "ms source interval_ms npu")
@dataclass(frozen=True)
class Latency:
    ms: float
    source: LatencySource
    interval_ms: tuple[float, float]
    """If measured, the minimum and median of the per-round medians. Otherwise derived from held-out errors."""
    npu: NpuUsage | None = None
    """Set if this latency comes from compiling a file with Vela."""
