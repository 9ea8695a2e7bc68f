"""The metrics that the report stores for one model file."""

from mobilefit.export.accuracy import Accuracy, encode_metrics
from mobilefit.networks.graph import Graph
from mobilefit.networks.network import Network
from mobilefit.profilers.costs import CostModel
from mobilefit.profilers.ethos.compiler import CompiledModel
from mobilefit.profilers.latency import Latency
from mobilefit.reports.block_costs import compute_block_costs, compute_peak_activation_bytes
from mobilefit.reports.schema import ModelMetrics, Role


def compute_model_metrics(
    role: Role,
    network: Network,
    lowered: Graph,
    precision: str,
    *,
    size_bytes: int,
    costs: CostModel | None,
    measured: Latency | None,
    accuracy: Accuracy | None = None,
    compiled: CompiledModel | None = None,
) -> ModelMetrics:
    """The metrics of `network`, exported as `lowered` in `precision`. `costs` predicts the latency unless `measured`.

    The "original" `role` takes the float metrics of `accuracy`, and any other role the file's.
    """
    metrics = () if not accuracy else accuracy.float_metrics if role == "original" else accuracy.metrics
    predicted = costs.estimate_latency(lowered) if costs else None
    return ModelMetrics(
        role=role,
        precision=precision,
        macs=network.graph.macs,
        params=network.graph.params,
        size_bytes=size_bytes,
        latency=measured or predicted,
        blocks=compute_block_costs(network.graph, lowered, costs, compiled),
        name=network.name,
        resolution=network.resolution,
        peak_activation_bytes=compute_peak_activation_bytes(lowered, precision),
        predicted=predicted,
        **encode_metrics(metrics),
    )
