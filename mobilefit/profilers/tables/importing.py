"""Reads the block tables of Once-for-All and ProxylessNAS as latency table entries."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering
from mobilefit.networks.blocks import ConvBlock, InvertedResidual
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, Add, GlobalPool, Input
from mobilefit.profilers.tables.cost_model import KernelCosts, scale_rates
from mobilefit.profilers.tables.fitting import fit_entries
from mobilefit.profilers.tables.kernels import FAMILIES, Kernel, count_kernels, expand_kernel_counts, extract_kernels
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.profilers.tables.table import CostFit, Entry
from mobilefit.profilers.tables.terms import get_prior_rates
from mobilefit.storage import read_with_limit

_MAX_FILE_BYTES = 1_000_000
_MAX_WEIGHTS = 50_000_000
_SIZE = r"[1-9]\d{0,4}"
_KEY_PATTERN = re.compile(
    rf"(?P<layer>Conv|Conv_1|Conv_2|AvgPool2D|Logits|expanded_conv)"
    rf"-input:(?P<height>{_SIZE})x(?P<width>{_SIZE})x(?P<inputs>{_SIZE})"
    rf"-output:(?:{_SIZE}x{_SIZE}x)?(?P<outputs>{_SIZE})"
    rf"(?:-expand:(?P<expand>{_SIZE})-kernel:(?P<kernel>[1-9])-stride:(?P<stride>[1-4])-idskip:(?P<skip>[01])"
    r"(?:-se:(?P<excite>[01])-hs:(?P<hard_swish>[01]))?)?"
)


def read_blocks(path: Path, lowering: Lowering) -> list[Entry]:
    """The entries of the YAML file at `path`, as kernels of `lowering`. Raises MobilefitError if it is malformed."""
    hint = "Expected a Once-for-All or ProxylessNAS table: block keys, each with its `mean` in milliseconds."
    try:
        blocks = yaml.safe_load(read_with_limit(path, _MAX_FILE_BYTES, "a block table"))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        position = getattr(error, "problem_mark", None)
        location = f", at line {position.line + 1}" if position else ""
        raise MobilefitError(f"{path} is not valid UTF-8 YAML{location}.\n{hint}") from error
    if not isinstance(blocks, dict) or not blocks:
        raise MobilefitError(f"{path} contains no blocks.\n{hint}")
    # Only Once-for-All's keys have `hs`. Its stem and head use hard-swish, and its `expand` counts channels.
    is_once_for_all = any("-hs:" in str(key) for key in blocks)
    entries = []
    for key, timing in blocks.items():
        try:
            mean_ms, count = float(timing["mean"]), int(timing.get("count", 1))
            if not (0 < mean_ms < math.inf and count > 0):
                raise ValueError
            kernels = count_kernels(_parse_block_kernels(key.strip(), is_once_for_all, lowering))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise MobilefitError(f"{path}: invalid entry {str(key)[:120]!r}.\n{hint}") from error
        entries.append(Entry("block", (mean_ms,), count, None, None, kernels))
    return entries


def _parse_block_kernels(key: str, is_once_for_all: bool, lowering: Lowering) -> list[Kernel]:
    match = _KEY_PATTERN.fullmatch(key)
    if not match or (match["layer"] == "expanded_conv") != bool(match["expand"]):
        raise ValueError(key)
    sizes = {name: int(text) for name, text in match.groupdict("0").items() if name != "layer"}
    input_channels, output_channels = sizes["inputs"], sizes["outputs"]
    inner_channels = sizes["expand"] * (1 if is_once_for_all else input_channels)
    if (input_channels + inner_channels) * (output_channels + inner_channels) > _MAX_WEIGHTS:
        raise ValueError(key)
    builder = Builder()
    x = builder.add_node("features", Input((input_channels, sizes["height"], sizes["width"])))
    activation: ActivationKind = "hard_swish" if is_once_for_all else "relu6"
    if match["layer"] == "expanded_conv":
        activation = "hard_swish" if sizes["hard_swish"] else "relu6"
        expansion = None if inner_channels == input_channels else inner_channels
        kernel_size, stride, has_excite = sizes["kernel"], sizes["stride"], bool(sizes["excite"])
        x = InvertedResidual(output_channels, expansion, kernel_size, stride, activation, has_excite).build(builder, x)
    elif match["layer"] == "Conv":
        x = ConvBlock(output_channels, activation, kernel=3, stride=2).build(builder, x)
    elif match["layer"].startswith("Conv_"):
        x = ConvBlock(output_channels, activation).build(builder, x)
    else:
        if sizes["height"] * sizes["width"] > 1 or match["layer"] == "AvgPool2D":
            x = builder.add_node("pool", GlobalPool(), x)
        if match["layer"] == "Logits":
            x = builder.add_dense("classifier", x, output_channels)
    lowered = lower_without_weights(builder.to_graph(x), lowering)
    return [
        kernel
        for node, kernel in zip(lowered.nodes, extract_kernels(lowered), strict=True)
        if node.inputs and (sizes["skip"] or not isinstance(node.op, Add))
    ]


def fit_blocks(entries: Sequence[Entry]) -> CostFit:
    """Fit the imported `entries`. Kernel families that they lack get the prior rates, scaled to their latencies."""
    fit = fit_entries(entries)
    prior_rates = {family: get_prior_rates(family) for family in FAMILIES}
    prior_costs = KernelCosts(prior_rates)
    scale = statistics.median(
        entry.latency_ms / float(prior_costs.predict_kernel_ms(expand_kernel_counts(entry.kernels)).sum())
        for entry in entries
    )
    return replace(fit, rates={**scale_rates(prior_rates, scale), **fit.rates})
