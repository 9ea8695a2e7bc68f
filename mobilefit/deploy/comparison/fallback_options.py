"""Applies a comparison's model options to the sources that are imported: .pt2 and .keras files, and SavedModels."""

from dataclasses import replace

from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.networks.output_spec import UnknownSpec


def apply_fallback(model: Model, fallback: Model, needs_preprocess: bool) -> Model:
    """`model` with the options of `fallback` that neither it nor its file specifies.

    With `needs_preprocess`, raises MobilefitError if the normalization is still unknown.
    """
    network = load_network(model)
    model = replace(model, channel_order=model.channel_order or fallback.channel_order)
    if not network.labels:
        model = replace(model, labels=fallback.labels)
    if isinstance(network.task_spec, UnknownSpec):
        model = replace(model, output_kind=fallback.output_kind, threshold=fallback.threshold)
    if network.knows_preprocess:
        return model
    if needs_preprocess and not (fallback.mean and fallback.std):
        raise MobilefitError(
            f"{model.name} does not say how its input is normalized. "
            f"Pass {format_option('mean')} and {format_option('std')}, for pixels from 0 to 1."
        )
    return replace(model, mean=fallback.mean, std=fallback.std)
