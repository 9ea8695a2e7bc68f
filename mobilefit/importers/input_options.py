"""Applies a Model's preprocessing options and channel order, over those that its source declares."""

from dataclasses import replace

from mobilefit.data.preprocess import Stretch
from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers.metadata import ModelMetadata
from mobilefit.networks.channel_order import reverse_input_channels
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.networks.validation import check_preprocess
from mobilefit.progress import logger


def apply_input_options(network: Network, model: Model, metadata: ModelMetadata) -> Network:
    """`network` with `model`'s options applied over its source's `metadata`. The result always takes RGB."""
    network = _override_preprocess(network, model)
    if network.knows_preprocess:
        require_srgb_input(network.name, metadata)
    if not takes_bgr(network.name, model, metadata):
        return replace(network, assumes_rgb=assumes_rgb(model, metadata))
    logger.info(
        f"{network.name} takes BGR, with its mean and std in that order. The channel swap is folded into the network, "
        "so every file written from it takes RGB."
    )
    return reverse_input_channels(network)


def takes_bgr(name: str, model: Model, metadata: ModelMetadata) -> bool:
    """Whether the model `name` takes BGR, by `model` or else `metadata`. Raises MobilefitError if it cannot."""
    if model.channel_order == "bgr" and metadata.is_always_rgb:
        raise MobilefitError(
            f"{name} takes RGB, like every zoo model and every file written by mobilefit, even from a BGR source. "
            f"Omit {format_option('channel_order')}."
        )
    return (model.channel_order or metadata.channel_order) == "bgr"


def assumes_rgb(model: Model, metadata: ModelMetadata) -> bool:
    """Whether neither `model` nor `metadata` gives the channel order."""
    return not (model.channel_order or metadata.channel_order or metadata.is_always_rgb)


def require_srgb_input(name: str, metadata: ModelMetadata) -> None:
    if metadata.takes_linear_light:
        raise MobilefitError(
            f"{name} declares Image.ColorSpaceGamma=Linear, and mobilefit feeds images as stored, in sRGB.\n"
            "If it was trained on images as stored, remove that metadata property."
        )


def _override_preprocess(network: Network, model: Model) -> Network:
    options = {"mean": model.mean, "std": model.std, "crop_pct": model.crop_pct, "interpolation": model.interpolation}
    overrides = {key: value for key, value in options.items() if value is not None}
    if not overrides:
        return network
    mean, std, crop_pct, interpolation = map(format_option, options)
    if isinstance(network.preprocess, Stretch) and model.crop_pct not in (None, 1):
        raise MobilefitError(f"{network.name} is a detector, which takes the whole image. Omit {crop_pct}.")
    if not (network.knows_preprocess or (model.mean and model.std)):
        raise MobilefitError(f"{network.name} does not specify its input normalization, so pass both {mean} and {std}.")
    preprocess = replace(network.preprocess, **overrides)  # type: ignore[arg-type]
    try:
        check_preprocess(preprocess)
    except ValueError as error:
        raise MobilefitError(f"Check {mean}, {std}, {crop_pct} and {interpolation}: {error}.") from error
    if not (network.knows_preprocess or model.crop_pct):
        logger.info(
            f"{network.name} specifies no crop, so images are center-cropped to {preprocess.crop_pct:.0%} "
            f"of their shorter side. {crop_pct} overrides that."
        )
    return replace(network, image_preprocess=preprocess, knows_preprocess=True)
