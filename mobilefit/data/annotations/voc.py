"""Reads Pascal VOC annotations: an XML file per image, and a list of images per split."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from mobilefit.data.annotations.boxes import ImageAnnotation, PixelBox, parse_coordinate, parse_size
from mobilefit.data.splits import IMAGE_SUFFIX, SkippedFile
from mobilefit.errors import MobilefitError
from mobilefit.storage import read_with_limit

_MAX_FILE_BYTES = 10_000_000
_EDGES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path, images_by_stem: Mapping[str, Sequence[Path]]) -> ImageAnnotation | SkippedFile:
    """Parse the XML file `path`, and find its image in `images_by_stem`. An invalid file is returned as skipped."""
    try:
        root = ElementTree.fromstring(read_with_limit(path, _MAX_FILE_BYTES, "an annotation").lstrip())
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        size = parse_size(*(_find_text(root, f"size/{side}") for side in ("width", "height")))
        boxes = tuple(map(_parse_box, root.iterfind("object")))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        return SkippedFile(path, f"not a usable Pascal VOC annotation ({error}); fix or remove it")
    # The file's name takes precedence, since <filename> is often stale after a rename.
    stated_path = PureWindowsPath(_find_text(root, "filename") or "")
    if not (candidates := images_by_stem.get(path.stem) or images_by_stem.get(stated_path.stem)):
        return SkippedFile(path, f"no image is named {path.stem}; add it, or remove the annotation")

    def score_proximity(image_path: Path) -> tuple[int, int, bool]:
        """labels/val/1.xml matches images/val/1.jpg, not images/train/1.jpg or masks/val/1.png."""
        common_names = {*image_path.parent.parts} & {*path.parent.parts}
        return len({*image_path.parents} & {*path.parents}), len(common_names), image_path.name == stated_path.name

    return ImageAnnotation(path, max(candidates, key=score_proximity), size, boxes)


def read_image_list(path: Path) -> list[str]:
    """Return the image names that `path` lists, without the directories and suffixes that some tools write."""
    try:
        lines = read_with_limit(path, _MAX_FILE_BYTES, "a list of images").decode("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise MobilefitError(f"{path} is not UTF-8 text. Save it as UTF-8, with one image name per line.") from error
    names = (PureWindowsPath(line.strip()) for line in lines if line.strip())
    return list(dict.fromkeys(name.stem if IMAGE_SUFFIX.fullmatch(name.suffix) else name.name for name in names))


def _parse_box(element: ElementTree.Element) -> PixelBox:
    if not (label := _find_text(element, "name")):
        raise ValueError("an object has no name")
    edges = [parse_coordinate(_find_text(element, f"bndbox/{edge}"), f"{edge} of a {label}") for edge in _EDGES]
    left, top, right, bottom = edges
    return PixelBox(left, top, right, bottom, label, (_find_text(element, "difficult") or "").lower() in ("1", "true"))


def _find_text(element: ElementTree.Element, path: str) -> str | None:
    return element.findtext(path, "").strip() or None
