"""Downloads timm checkpoints from the Hugging Face Hub, and parses their config.json."""

import json
from dataclasses import dataclass
from pathlib import Path

from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.validation import check_labels, check_preprocess
from mobilefit.progress import logger
from mobilefit.storage import MALFORMED_DATA_ERRORS, format_data_error, read_with_limit

CONFIG_FILE = "config.json"
MAX_FILE_BYTES = 2_000_000_000
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_MAX_CONFIG_BYTES = 10_000_000
_MAX_TIMEOUT_S = 86_400
_SUPPORTED_MODEL_ARGS = ("num_classes", "in_chans", "drop_rate", "drop_path_rate")


@dataclass(frozen=True)
class TimmConfig:
    architecture: str | None
    preprocess: Preprocess
    labels: tuple[str, ...]
    is_imagenet: bool
    """Whether the tag indicates that it was last trained on ImageNet-1k."""


def download_file(repository: str, names: tuple[str, ...] = _WEIGHTS_FILES) -> Path:
    """Return the path of the first of `names` in `repository`, from the cache if possible. Raises MobilefitError."""
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # Users set this to years to disable the timeout, and httpcore2 2.19 overflows above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        for filename in names:
            if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
                return Path(cached)
        for filename in names:
            try:
                # Request the metadata first: offline, hf_hub_download would log retries for 30 s.
                url = hub.hf_hub_url(repository, filename)
                size_bytes = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size
            except RemoteEntryNotFoundError:
                continue
            if (size_bytes or 0) <= MAX_FILE_BYTES:
                logger.info(f"Downloading {filename} of {repository}")
                return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # The Hub client's errors share no base class with its HTTP library's.
        raise MobilefitError(
            f"Cannot download {repository} from the Hugging Face Hub ({type(error).__name__}).\n"
            f"Check the name and the connection, or copy its weights and {CONFIG_FILE} here "
            f"and pass {format_option('weights', 'PATH')}."
        ) from error
    limit_gb = MAX_FILE_BYTES / 1e9
    raise MobilefitError(f"{repository} has no {' or '.join(names)} under {limit_gb:g} GB. Pass a timm checkpoint.")


def read_config(path: Path, hint: str) -> TimmConfig:
    """Parse the timm config at `path`. Raises MobilefitError, ending in `hint` if the file is malformed."""
    try:
        config = json.loads(read_with_limit(path, _MAX_CONFIG_BYTES, "a config"))
        pretrained_cfg = config["pretrained_cfg"]
        size, mean, std = pretrained_cfg["input_size"][-1], tuple(pretrained_cfg["mean"]), tuple(pretrained_cfg["std"])
        preprocess = Preprocess(size, pretrained_cfg["crop_pct"], pretrained_cfg["interpolation"], mean, std)
        names = config.get("label_names") or ()
        # timm also allows a mapping from output index to name.
        labels = tuple(names[str(index)] for index in range(len(names))) if isinstance(names, dict) else tuple(names)
        check_preprocess(preprocess)
        check_labels(labels)
        architecture = config.get("architecture") or pretrained_cfg.get("architecture")
        overrides = [key for key in config.get("model_args", {}) if key not in _SUPPORTED_MODEL_ARGS]
    except MALFORMED_DATA_ERRORS as error:
        raise MobilefitError(f"{path} is not a timm config: {format_data_error(error)}. {hint}") from error
    if config.get("global_pool", "avg") != "avg":
        overrides.append("global_pool")
    if overrides:
        raise MobilefitError(f"{path} changes the network's {overrides[0]}. Pass an ONNX export from timm instead.")
    if pretrained_cfg.get("crop_mode", "center") != "center":
        logger.info(f"{path} sets crop_mode '{pretrained_cfg['crop_mode']}'. Using a center crop instead.")
    is_imagenet = str(pretrained_cfg.get("tag")).endswith("in1k")
    return TimmConfig(architecture and str(architecture), preprocess, labels, is_imagenet)
