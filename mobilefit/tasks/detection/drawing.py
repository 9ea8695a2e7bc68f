"""Draws detections on images."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array
from mobilefit.storage import write_atomically

_COLORS = ("#d62728", "#1f63c4", "#12803c", "#b35900", "#7b3fb5", "#0a7f8c", "#c2187a", "#5c5c00", "#444444")
_PNG_SIGNATURE = "Software", "mobilefit predict"


def draw_boxes(image: Image.Image, detections: Array, labels: Sequence[str]) -> Image.Image:
    """A copy of `image`, without metadata, with `detections` captioned by `labels` and the best ones on top."""
    canvas, unit = Image.fromarray(np.asarray(image)), max(image.size) / 400
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(max(11, round(9 * unit)))
    for top, left, bottom, right, index, score in detections[::-1].tolist():
        box = left * image.width, top * image.height, right * image.width, bottom * image.height
        color, name = _COLORS[int(index) % len(_COLORS)], labels[int(index)] if labels else f"class {index:g}"
        draw.rectangle(box, outline=color, width=max(2, round(1.3 * unit)))
        caption = f"{' '.join(name.split())} {score:.0%}"
        *_, width, height = draw.textbbox((0, 0), caption, font)
        x, y = max(0, min(box[0], image.width - width - 4)), max(0, box[1] - height - 2)
        draw.rectangle((x, y, x + width + 4, y + height + 2), fill=color)
        draw.text((x + 2, y), caption, "white", font)
    return canvas


def write_drawing(path: Path, drawing: Image.Image) -> None:
    content, metadata = io.BytesIO(), PngImagePlugin.PngInfo()
    metadata.add_text(*_PNG_SIGNATURE)
    drawing.save(content, "PNG", pnginfo=metadata, compress_level=1)
    write_atomically(path, content.getvalue())


def choose_drawing_paths(images: Sequence[Path], directory: Path, force: bool) -> dict[Path, Path]:
    """A path in `directory` for each of `images`. Without `force`, only an earlier drawing may be replaced."""
    paths, used_names = dict[Path, Path](), set[str]()
    for number, image in enumerate(dict.fromkeys(images), 1):
        name = image.stem
        while name.casefold() in used_names:
            name += f"-{number}"
        used_names.add(name.casefold())
        paths[image] = path = directory / f"{name}.boxes.png"
        if path.exists() and not (force or _is_drawing(path)):
            raise MobilefitError(
                f"{path} already exists, and is not a drawing by mobilefit. "
                f"Choose another {format_option('out')}, or pass {format_option('force', True)}."
            )
    return paths


def _is_drawing(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return _PNG_SIGNATURE in image.info.items()
    except OSError:
        return False
