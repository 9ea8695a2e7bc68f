"""Image decoding, resizing and cropping."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from mobilefit.cores import get_thread_count
from mobilefit.data.preprocess import Pixels, Preprocess, Stretch
from mobilefit.errors import MobilefitError, UnusableFile

MAX_MEGAPIXELS = 150
MAX_ASPECT_RATIO = 100  # Resizing by the short side would make a thinner image too large.

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_TOO_LARGE_REASON = f"over the limit of {MAX_MEGAPIXELS} megapixels; scale it down"
_MAX_JPEG_SIDE = 65535
_LARGE_PIXEL_COUNT = 16_000_000  # 64 MB for each copy
_STRIP_HEIGHT = 128
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_pillow_lock = threading.Lock()


class ImageError(UnusableFile):
    """A file that cannot be used as an image."""


class NotAnImageError(ImageError):
    """A file whose content is in no supported image format."""


class UnreadableError(ImageError):
    """A file that the OS could not open or read. Its content may be valid."""


def load_pixels(path: Path, preprocess: Preprocess) -> NDArray[np.uint8]:
    """Decode `path` to (size, size, 3) as timm's evaluation transform does for `preprocess`. Raises `ImageError`."""
    size = preprocess.size
    short_side = math.floor(size / preprocess.crop_pct)

    def get_resized_size(width: int, height: int) -> tuple[int, int]:
        if isinstance(preprocess, Stretch):
            return short_side, short_side
        return int(short_side * width / min(width, height)), int(short_side * height / min(width, height))

    # Twice the target size keeps enough detail for the resize, and decodes typical dataset images at full size.
    with _open_checked(path, min_side=2 * short_side) as source:
        image = _decode_upright(source, get_resized_size, Image.Resampling[preprocess.interpolation.upper()])
    left, top = round((image.width - size) / 2), round((image.height - size) / 2)
    return np.array(image.crop((left, top, left + size, top + size)))


def load_image(path: Path) -> Image.Image:
    """Decode `path` to RGB at full size, with its EXIF orientation applied. Raises `ImageError`."""
    with _open_checked(path) as image:
        return _decode_upright(image, lambda width, height: (width, height), Image.Resampling.NEAREST)


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height of `load_image(path)`, reading only the header where the format allows."""
    with _open_checked(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return (image.height, image.width) if is_transposed else image.size


def iterate_batches(paths: Sequence[Path], preprocess: Preprocess, batch_size: int) -> Iterator[Pixels]:
    """Yield `paths` in order as batches of `batch_size`, each decoded with `preprocess` only when it is requested."""
    for start in range(0, len(paths), batch_size):
        yield load_batch(paths[start : start + batch_size], preprocess)


def load_batch(paths: Sequence[Path], preprocess: Preprocess) -> Pixels:
    """Decode `paths` with `preprocess` in parallel, into one array in the same order."""
    pixels = np.empty((len(paths), preprocess.size, preprocess.size, 3), np.uint8)

    def decode_into_batch(index: int) -> None:
        pixels[index] = load_pixels(paths[index], preprocess)

    with ThreadPoolExecutor(get_thread_count()) as executor:
        list(executor.map(decode_into_batch, range(len(paths))))
    return pixels


def describe_decoders() -> str:
    """Describe everything besides a file's content that determines whether it is usable, as a cache key."""
    return f"Pillow {PIL.__version__}, HEIC {_has_heic_decoder()}, limits {MAX_MEGAPIXELS} and {MAX_ASPECT_RATIO}"


def _has_heic_decoder() -> bool:
    return find_spec("pillow_heif") is not None


def _open_image(path: Path, file: BinaryIO) -> Image.Image:
    if not file.read(12)[4:].startswith(_HEIC_BRANDS):
        return Image.open(file, formats=_FORMATS)
    if not _has_heic_decoder():
        raise ImageError(path, "HEIC needs a decoder; run `pip install pillow-heif`, or convert it to JPEG")
    from pillow_heif import HeifImageFile

    file.seek(0)
    heif_file: Callable[[BinaryIO], Image.Image] = HeifImageFile
    return heif_file(file)


def _decode_upright(
    image: Image.Image, get_size: Callable[[int, int], tuple[int, int]], resampling: Image.Resampling
) -> Image.Image:
    """Decode `image` to RGB with its EXIF orientation, resized by `resampling` to `get_size(width, height)`."""
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    transpose = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    if image.width * image.height <= _LARGE_PIXEL_COUNT:
        upright = _convert_to_rgb(image if transpose is None else image.transpose(transpose))
        return upright.resize(get_size(*upright.size), resampling)
    step = -1 if orientation in _TRANSPOSED_ORIENTATIONS else 1
    width, height = get_size(*image.size[::step])[::step]
    # A resize is separable, so its horizontal pass can run on strips, and no step copies the whole image.
    narrowed = Image.new("RGB", (width, image.height))
    for top in range(0, image.height, _STRIP_HEIGHT):
        strip = _convert_to_rgb(image.crop((0, top, image.width, min(top + _STRIP_HEIGHT, image.height))))
        narrowed.paste(strip.resize((width, strip.height), resampling), (0, top))
    image.close()
    resized = narrowed.resize((width, height), resampling)
    return resized if transpose is None else resized.transpose(transpose)


@contextmanager
def _lock_pillow() -> Iterator[None]:
    """Exclude other threads, and silence Pillow's size warning, which `MAX_MEGAPIXELS` replaces."""
    with _pillow_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        yield


@contextmanager
def _open_checked(path: Path, min_side: int = _MAX_JPEG_SIDE) -> Iterator[Image.Image]:
    """Open `path` and check its limits. A JPEG is downscaled while both sides stay at least `min_side`.

    Only one large image is open at a time. Any exception in the context but MemoryError becomes an `ImageError`.
    """
    try:
        with path.open("rb") as file, ExitStack() as stack:
            file.peek()  # Wait for slow storage outside the lock.
            with _lock_pillow():
                image = _open_image(path, file)
            _check_limits(path, image)
            stored_pixel_count = image.width * image.height
            image.draft(None, (min_side, min_side))
            # A progressive JPEG is buffered at its stored size, whatever size it is decoded to.
            if (
                stored_pixel_count if image.info.get("progressive") else image.width * image.height
            ) > _LARGE_PIXEL_COUNT:
                stack.enter_context(_lock_pillow())
                stack.callback(image.close)
            yield image
    except MemoryError as error:  # The file is valid, so skipping it would make the dataset depend on the machine.
        raise MobilefitError(f"Out of memory while decoding {path}. Scale it down, or free some memory.") from error
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise NotAnImageError(path, "not an image in a known format; save it as JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise ImageError(path, _TOO_LARGE_REASON) from error
    except Exception as error:  # Pillow's decoders raise many exception types on damaged data.
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(path, f"{error.strerror}; check the path and its permissions") from error
        raise ImageError(path, f"damaged ({error}); replace or remove it") from error


def _check_limits(path: Path, image: Image.Image) -> None:
    if image.width * image.height > MAX_MEGAPIXELS * 1e6:
        raise ImageError(path, _TOO_LARGE_REASON)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ImageError(path, f"one side is over {MAX_ASPECT_RATIO} times the other; crop it")
    if image.mode == "F":
        raise ImageError(path, "floating-point pixels have no fixed range; save it with 8 or 16 bits")


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow's conversion clips to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # A transparent pixel's color is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
