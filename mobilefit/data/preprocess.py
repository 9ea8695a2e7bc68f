"""Image preprocessing: resize, crop and normalization parameters."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mobilefit.encoding import stored_as

Pixels = NDArray[np.uint8]
"""RGB images with shape (count, height, width, 3)."""


@stored_as("Preprocess", "size crop_pct interpolation mean std")
@dataclass(frozen=True)
class Preprocess:
    """Resize the short side to `size / crop_pct`, crop the center, then `(pixel / 255 - mean) / std`."""

    size: int
    crop_pct: float
    interpolation: Literal["bilinear", "bicubic"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Preprocess:
        preprocess_class = {"crop": Preprocess, "stretch": Stretch}[fields.get("resize", "crop")]
        mean, std = tuple(fields["mean"]), tuple(fields["std"])
        return preprocess_class(fields["size"], fields["crop_pct"], fields["interpolation"], mean, std)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.size, self.size

    @property
    def record_dtype(self) -> np.dtype[Any]:
        """The dtype of one decoded image."""
        return np.dtype((np.uint8, (self.size, self.size, 3)))

    def to_inputs(self, pixels: Pixels) -> list[NDArray[np.float32]]:
        return [self.normalize(pixels)]

    def normalize(self, pixels: Pixels) -> NDArray[np.float32]:
        """Normalize `pixels` to shape (count, 3, height, width). The memory layout stays channels-last."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        # Broadcast over whole rows: NumPy is several times slower with an inner axis of length 3.
        width = pixels.shape[2]
        scale, offset = np.tile(1 / (255 * std), width), np.tile(mean / std, width)
        rows: NDArray[Any] = pixels.reshape(-1, width * 3) * scale - offset
        return rows.astype(np.float32, copy=False).reshape(pixels.shape).transpose(0, 3, 1, 2)


@stored_as("Stretch", "size crop_pct interpolation mean std resize")
@dataclass(frozen=True)
class Stretch(Preprocess):
    """A detector's preprocessing: the whole image is resized to a square, so that no object is cropped out."""

    resize: Literal["stretch"] = "stretch"
