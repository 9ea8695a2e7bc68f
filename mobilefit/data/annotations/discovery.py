"""Discovers the annotations under a directory, and the split of each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mobilefit.data.annotations.boxes import MAX_CLASSES, AnnotationValidator, ImageAnnotation
from mobilefit.data.annotations.coco import read_coco
from mobilefit.data.annotations.voc import read_image_list, read_voc
from mobilefit.data.csv_files import LabelRegistry
from mobilefit.data.image_directories import list_unused_images, walk_files
from mobilefit.data.layouts import find_image_layout
from mobilefit.data.splits import IMAGE_SUFFIX, Layout, Sample, SkippedFile, Split, log_skipped_files
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger, track_progress
from mobilefit.storage import translate_read_errors

_SPLIT_PATTERN = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")
_NON_DETECTION_PREFIXES = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
_SNIFF_BYTES = 1_000_000

_Entry = ImageAnnotation | SkippedFile
_AnnotationsBySplit = dict[str, list[_Entry]]


def find_box_layout(root: Path) -> Layout:
    """List the images under `root` with their Pascal VOC or COCO annotations, or unlabeled if there are none."""
    if layout := find_annotations(root):
        return replace(layout, ignored=list_unused_images(root, layout) if root.is_dir() else ())
    layout = find_image_layout(root)
    return replace(layout, train=_strip_labels(layout.train), val=_strip_labels(layout.val))


def _strip_labels(split: Split | None) -> Split | None:
    return split and replace(split, files=tuple(Sample(sample.path, None) for sample in split.files))


def find_annotations(root: Path) -> Layout | None:
    """Read the annotations under `root`, or return None if there are none. If the test split has boxes, it is the
    evaluation split, and val joins the training data as in VOC's trainval."""
    splits = _read_splits(root)
    if not any(splits.values()):
        return None
    has_test_boxes = any(isinstance(entry, ImageAnnotation) and entry.boxes for entry in splits.get("test", ()))
    val_name = "test" if has_test_boxes else "val"
    train_names = [name for name in ("trainval", "train", "val", "") if splits.get(name) and name != val_name]
    if splits.get("") and len(splits) > 1:
        logger.info(f"{len(splits[''])} annotations in {root} have no split, so they are used for training.")
    labels = LabelRegistry()
    train = _create_split(root, " and ".join(filter(None, train_names)), map(splits.__getitem__, train_names), labels)
    val = _create_split(root, val_name, [splits.get(val_name, [])], labels)
    if len(labels) > MAX_CLASSES:
        raise MobilefitError(f"{root} has {len(labels):,} classes, and the limit is {MAX_CLASSES:,}. Merge some.")
    if train and val:
        return Layout(train, val)
    return Layout(train or val or _create_split(root, "", splits.values(), labels), None)


def _read_splits(root: Path) -> _AnnotationsBySplit:
    if root.suffix.lower() == ".json" and not root.is_dir():
        return {"": [*read_coco(root)]}
    if root.is_file():
        is_voc_list = root.absolute().parent.parent.name == "ImageSets"
        return _read_voc_splits(list(walk_files(root.absolute().parents[2])), root, {"": root}) if is_voc_list else {}
    files = list(walk_files(root))
    if any(map(_is_voc, files)):
        lists = [path for path in files if path.parent.name in ("Main", "ImageSets") and path.suffix == ".txt"]
        return _read_voc_splits(files, root, _select_split_lists(root, lists))
    splits: _AnnotationsBySplit = defaultdict(list)
    for path in filter(_is_coco, files):
        splits[_infer_split(path, root)] += read_coco(path)
    return splits


def _select_split_lists(root: Path, lists: Sequence[Path]) -> dict[str, Path]:
    split_lists = [path for path in lists if _SPLIT_PATTERN.fullmatch(path.stem.lower())]
    if len(directories := sorted({path.parent for path in split_lists})) > 1:
        raise MobilefitError(f"{root} has several Pascal VOC sets: {directories[0]} and {directories[1]}. Give one.")
    list_by_split = {_infer_split(path, path.parent): path for path in split_lists}
    if "trainval" in list_by_split and "test" in list_by_split:
        return {name: list_by_split[name] for name in ("trainval", "test")}
    return {name: path for name, path in list_by_split.items() if name != "trainval" or "train" not in list_by_split}


def _read_voc_splits(files: Sequence[Path], root: Path, lists: dict[str, Path]) -> _AnnotationsBySplit:
    images = defaultdict(list)
    for path in files:
        if IMAGE_SUFFIX.fullmatch(path.suffix):
            images[path.stem].append(path)
    annotations = [path for path in files if path.suffix.lower() == ".xml"]
    if not lists:
        return _split_by_directory(root, annotations, images)
    splits: _AnnotationsBySplit = defaultdict(list)
    by_stem = {path.stem: path for path in annotations}
    for split, list_path in lists.items():
        for name in read_image_list(list_path):
            missing = SkippedFile(list_path, f"it lists {name}, which has no annotation")
            splits[split].append(read_voc(by_stem[name], images) if name in by_stem else missing)
    return splits


def _split_by_directory(root: Path, annotations: list[Path], images: dict[str, list[Path]]) -> _AnnotationsBySplit:
    """An unannotated image next to annotated ones may contain objects, so it is skipped, not used as background."""
    splits: _AnnotationsBySplit = defaultdict(list)
    split_by_path: dict[Path, str] = {}
    for path in annotations:
        splits[split := _infer_split(path.parent, root)].append(annotation := read_voc(path, images))
        if isinstance(annotation, ImageAnnotation):
            split_by_path[annotation.image_path] = split_by_path[annotation.image_path.parent] = split
    for name in sorted(images.keys() - {path.stem for path in annotations}):
        for image_path in images[name]:
            if image_path not in split_by_path and image_path.parent in split_by_path:
                skipped = SkippedFile(image_path, "it has no annotation; add one, even if empty")
                splits[split_by_path[image_path.parent]].append(skipped)
    return splits


def _is_voc(path: Path) -> bool:
    return path.suffix.lower() == ".xml" and _matches_head(path, rb"<annotation\b")


def _is_coco(path: Path) -> bool:
    has_coco_name = path.suffix.lower() == ".json" and not path.name.startswith(_NON_DETECTION_PREFIXES)
    return has_coco_name and _matches_head(path, rb'"file_name"|"category_id"')


def _matches_head(path: Path, pattern: bytes) -> bool:
    """Detect the format from the file's first bytes, so that a damaged file is still recognized and reported."""
    with translate_read_errors(path), path.open("rb") as file:
        return bool(re.search(pattern, file.read(_SNIFF_BYTES).replace(b"\0", b"")))


def _infer_split(path: Path, root: Path) -> str:
    """Return the last split name in `path` relative to `root`, or "" if there is none."""
    return "".join(_SPLIT_PATTERN.findall(path.relative_to(root).as_posix().lower())[-1:])


def _create_split(root: Path, name: str, parts: Iterable[Iterable[_Entry]], labels: LabelRegistry) -> Split | None:
    if not (unique_entries := _deduplicate_images(chain(*parts))):
        return None
    validator = AnnotationValidator(labels)
    for entry in track_progress(unique_entries, f"Reading {root}"):
        validator.add_annotation(entry)
    log_skipped_files(f"Clipped {len(validator.clipped_boxes)} of the boxes in {root}", validator.clipped_boxes, root)
    samples = tuple(sorted(validator.samples, key=lambda sample: sample.path.name))
    return Split(root, samples, name, tuple(validator.unusable), tuple(validator.skipped_boxes), "images")


def _deduplicate_images(entries: Iterable[_Entry]) -> list[_Entry]:
    """Merge overlapping lists, such as trainval and val. If an image's annotations differ, either may be stale."""
    unique_entries: dict[Path | SkippedFile, _Entry] = {}
    for entry in entries:
        first = unique_entries.setdefault(entry if isinstance(entry, SkippedFile) else entry.image_path, entry)
        if isinstance(first, SkippedFile) or isinstance(entry, SkippedFile):
            continue
        if {*first.boxes} != {*entry.boxes}:
            sources = " and ".join(dict.fromkeys((first.annotation_path.name, entry.annotation_path.name)))
            reason = f"it has two different sets of boxes in {sources}; keep one"
            unique_entries[entry.image_path] = SkippedFile(entry.image_path, reason)
    return list(unique_entries.values())
