"""Per-stage and per-block costs of a model and of its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from mobilefit.reports.schema import BlockCost


@dataclass(frozen=True)
class BreakdownRow:
    name: str
    stage: str
    current: BlockCost | None
    """None if the block or stage was removed."""
    baseline: BlockCost | None


def compare_blocks(blocks: Sequence[BlockCost], baseline_blocks: Sequence[BlockCost]) -> list[BreakdownRow]:
    current_by_name, baseline_by_name = ({cost.block: cost for cost in costs} for costs in (blocks, baseline_blocks))
    merged = baseline_by_name | current_by_name
    stages = list(dict.fromkeys(cost.stage for cost in merged.values()))
    rows = [
        BreakdownRow(name, cost.stage, current_by_name.get(name), baseline_by_name.get(name))
        for name, cost in merged.items()
    ]
    return sorted(rows, key=lambda row: stages.index(row.stage))


def compare_stages(blocks: Sequence[BlockCost], baseline_blocks: Sequence[BlockCost]) -> list[BreakdownRow]:
    return compare_blocks(sum_by_stage(blocks), sum_by_stage(baseline_blocks))


def sum_by_stage(blocks: Sequence[BlockCost]) -> list[BlockCost]:
    stages = []
    for stage in dict.fromkeys(block.stage for block in blocks):
        stage_blocks = [block for block in blocks if block.stage == stage]
        latencies_ms = [block.latency_ms for block in stage_blocks if block.latency_ms is not None]
        macs, params = sum(block.macs for block in stage_blocks), sum(block.params for block in stage_blocks)
        latency_ms = sum(latencies_ms) if len(latencies_ms) == len(stage_blocks) else None
        stages.append(BlockCost(stage, stage, stage_blocks[-1].shape, macs, params, latency_ms))
    return stages
