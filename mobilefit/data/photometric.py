"""Exposure, contrast and color transforms of decoded images, and the shifts that int8 files are checked under."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from mobilefit.data.modalities import InputTransform, Modalities, Records
from mobilefit.data.preprocess import Pixels

FloatImage = NDArray[np.float32]
"""One RGB image with shape (height, width, 3) and a nominal range of [0, 1]."""

SHIFTS: dict[str, Callable[[FloatImage], FloatImage]] = {
    "dark": lambda image: image * 0.3,
    "bright": lambda image: image * 1.8,
    "low contrast": lambda image: (image + 0.75) * 0.4,
    "color cast": lambda image: image * np.array([1.15, 0.9, 0.55], np.float32),
}
MAX_EXTRA_SHIFT_DROP = 3.0
"""The points that a file may lose under a shift, beyond its limit. Weak signals have fewer quantization levels."""

_CLIPPED_FRACTION = 0.005
# A higher gain would only amplify the noise of a blank image.
_MAX_GAIN = 10


def stretch_levels(pixels: Pixels) -> FloatImage:
    """Map the darkest and brightest values of the one image `pixels` to 0 and 1, as auto-exposure would."""
    low, high = np.quantile(pixels[::4, ::4], [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]).tolist()
    span = max(high - low, 255 / _MAX_GAIN)
    return ((pixels.astype(np.float32) - min(low, 255 - span)) / span).clip(0, 1)


def to_pixels(image: FloatImage) -> Pixels:
    return np.asarray((image.clip(0, 1) * 255).round(), np.uint8)


def get_image_views(records: Records, input_transform: InputTransform) -> list[Pixels]:
    """Return a writable view of each image input in `records`. Audio and vector modalities have none."""
    if isinstance(input_transform, Modalities):
        return [records[modality.name] for modality in input_transform.members if modality.kind == "image"]
    return [records]


def has_images(input_transform: InputTransform) -> bool:
    return bool(get_image_views(np.empty(0, input_transform.record_dtype), input_transform))


def shift_batches(batches: Iterable[Records], input_transform: InputTransform, shift: str) -> Iterable[Records]:
    """Yield copies of `batches` whose images are under `shift`, a key of `SHIFTS`.

    Levels are stretched first, so that a shift gives the same exposure for dim images as for ordinary ones.
    """
    for batch in batches:
        records = batch.copy()
        for images in get_image_views(records, input_transform):
            for pixels in images:
                pixels[:] = to_pixels(SHIFTS[shift](stretch_levels(pixels)))
        yield records
