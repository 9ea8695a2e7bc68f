"""Outlier channel splitting (after Zhao et al., 2019): a duplicated channel has one more bit of precision."""

from dataclasses import replace

import numpy as np
import torch

from mobilefit.networks.channels import ChannelGroup, find_channel_groups, slice_channels
from mobilefit.networks.graph import Graph, replace_weights
from mobilefit.networks.ops import Concat, Conv
from mobilefit.quantization.affine import get_qparams
from mobilefit.quantization.plan import QuantizationPlan

_SPLIT_GROUP_COUNT, _SPLITS_PER_GROUP = 2, 8


def _can_add_channels(graph: Graph, group: ChannelGroup) -> bool:
    ops = (graph[name].op for name in group.tensors)
    return not any(isinstance(op, Concat) or (isinstance(op, Conv) and op.groups > 1) for op in ops)


def split_outlier_channels(plan: QuantizationPlan) -> QuantizationPlan:
    """Duplicate `plan`'s noisiest channels. Consumers average the two copies, which round half a step apart."""
    groups = [group for group in find_channel_groups(plan.graph) if _can_add_channels(plan.graph, group)]
    groups.sort(key=lambda group: -sum(plan.divergences[name] for name in group.tensors))
    graph, statistics, rescalings = plan.graph, dict(plan.statistics), dict(plan.rescalings)
    for group in groups[:_SPLIT_GROUP_COUNT]:
        noise = sum(statistics[name].active_curvature * get_qparams(graph[name]).scale ** 2 for name in group.tensors)
        assert isinstance(noise, torch.Tensor)
        width, outliers = len(noise), noise.argsort(descending=True)[:_SPLITS_PER_GROUP].numpy()
        channels = np.concatenate([np.arange(width), outliers])
        signs = np.zeros(len(channels), np.float32)
        signs[outliers], signs[width:] = -1, 1

        graph = slice_channels(graph, {group: channels})
        fractions = (1 - np.abs(signs) / 2).reshape(1, -1, 1, 1)
        weights = {name: graph[name].weights["weight"] * fractions for name in group.consumers}
        graph = graph.replace_nodes(replace_weights(graph[name], weight=weight) for name, weight in weights.items())
        for name in group.tensors:
            if name in rescalings:
                rescalings[name] = rescalings[name].select_channels(channels)
            # Bias correction targets these means, which moves the offsets into each convolution's bias.
            offsets = torch.from_numpy(signs) * get_qparams(graph[name]).scale / 4
            duplicated = statistics[name].select_channels(channels)
            statistics[name] = replace(duplicated, means=duplicated.means + offsets)
    return replace(plan, graph=graph, statistics=statistics, rescalings=rescalings)
