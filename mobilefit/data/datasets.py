"""Opens a directory or a CSV table of images as disjoint train and validation splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mobilefit.data.holdout import (
    Holdout,
    SampleGroups,
    create_all_trained_error,
    hash_with_seed,
    hold_out_samples,
    separate_given_splits,
)
from mobilefit.data.image_validation import ImageIdentity
from mobilefit.data.labels import match_classes
from mobilefit.data.layouts import LayoutFinder, find_image_layout
from mobilefit.data.provenance import EMPTY_PROVENANCE, UNKNOWN_PROVENANCE, Provenance
from mobilefit.data.sample_index import SampleIdentity, SampleIndex
from mobilefit.data.splits import Sample, SkippedFile, Split, log_skipped_files, scan_split
from mobilefit.encoding import encode_ascii
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger

__all__ = ["Dataset", "Sample", "open_dataset", "open_evaluation_samples", "shuffle_balanced"]

_MIN_EVALUATION_SAMPLES = 20
_MAX_NAMED_DIRECTORIES = 3

type _Images = dict[Sample, ImageIdentity]


@dataclass(frozen=True)
class Dataset:
    root: Path
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]
    """Empty only if the dataset has a single distinct image."""
    classes: tuple[str, ...]
    """The classes of both splits, in natural sort order. Empty if the images are unlabeled."""
    split: str
    """How the split was made, for reports."""
    skipped: tuple[SkippedFile, ...]
    fingerprint: str
    """A hash of every image's content, label and split."""
    skipped_boxes: tuple[SkippedFile, ...] = ()
    groups: SampleGroups = field(default_factory=dict, compare=False, repr=False)
    """For each sample of `train`, a key that its near-duplicates share."""
    inherited_provenance: Provenance = field(default=EMPTY_PROVENANCE, compare=False, repr=False)
    """That of the models for which the split was made. They were not trained on `val`, if it is complete."""
    provenance: Provenance = field(default=EMPTY_PROVENANCE, compare=False, repr=False)
    """That of a network that derives from those models, and is trained on `train`."""


def open_dataset(
    root: Path, seed: int = 0, provenance: Provenance = EMPTY_PROVENANCE, find_layout: LayoutFinder = find_image_layout
) -> Dataset:
    """Validate the images that `find_layout` lists under `root`, and hold out 20% by `seed` unless the data defines
    its own splits. No validation image is a near-duplicate of a training image, or of one that `provenance` records.

    Raises `MobilefitError` if no training image is usable, or if `provenance` leaves none for validation.
    """
    layout = find_layout(root)
    if layout.train is None:
        if root.is_file():
            raise MobilefitError(f"{root} has no rows whose split is train. Add some, or remove the split column.")
        raise MobilefitError(f"{root} has no images in train/. Add some, or give {layout.val} itself.")
    train, skipped = _scan_nonempty(layout.train)
    val: _Images = {}
    ignored = list(layout.ignored)
    if layout.val:
        val, val_skipped = _scan_nonempty(layout.val)
        skipped += val_skipped
        if list_classes(train) and not list_classes(val):
            missing_item = "class directories" if layout.val.split_name is None else "labels"
            logger.info(f"{layout.val} has no {missing_item}, so validation is held out from {layout.train}.")
            ignored, val = ignored + [sample.path for sample in val], {}
        val = _align_labels(val, list_classes(train))

    index, holdout = _create_index(train | val), None
    if layout.val and val:
        given = Holdout(list(train), list(val), f"{layout.train.name} and {layout.val.name} as given")
        holdout = separate_given_splits(index, given, provenance, "images", index.find_copies)
    holdout = holdout or hold_out_samples(root, index, index.group_samples(train), seed, provenance, "images")
    if not holdout.train:
        raise MobilefitError("Every training image is also in the validation split. Remove that split to hold out 20%.")
    holdout = replace(holdout, notes=(*holdout.notes, *_describe_ignored_images(root, ignored)))
    holdout.log_notes(root)
    subsets = holdout.train, holdout.val
    contents = ([(sample.boxes or sample.label, index.hashes[sample]) for sample in subset] for subset in subsets)
    return Dataset(
        root,
        tuple(holdout.train),
        tuple(holdout.val),
        list_classes([*holdout.train, *holdout.val]),
        holdout.describe(),
        tuple(skipped),
        hash_with_seed(0, *map(encode_ascii, contents)).hex(),
        layout.train.skipped_boxes + (layout.val.skipped_boxes if layout.val else ()),
        index.group_samples(holdout.train),
        provenance,
        provenance.merge(index.record_split(*subsets)),
    )


def open_evaluation_samples(root: Path) -> tuple[Sample, ...]:
    """Return the validation split of `root` if it has one, otherwise all its samples."""
    return open_evaluation_dataset(root).val


def open_evaluation_dataset(
    root: Path, provenance: Provenance = UNKNOWN_PROVENANCE, find_layout: LayoutFinder = find_image_layout
) -> Dataset:
    """Return a dataset whose `val` is the validation split that `find_layout` lists under `root`, or else all images,
    less those that `provenance` was trained on. Raises `MobilefitError` if none remains."""
    layout = find_layout(root)
    splits = [split for split in (layout.val, layout.train) if split]
    images, skipped = _scan_nonempty(splits[0])
    unused = [sample.path for split in splits[1:] for sample in split.files if sample.has_image_suffix]
    is_unlabeled = not list_classes(images) and any(list_classes(split.files) for split in splits[1:])
    if is_unlabeled:
        splits, unused = splits[1:], [sample.path for sample in images]
        images, skipped = _scan_nonempty(splits[0])
    elif len(splits) > 1 and should_extend_split(len(images), len(unused), provenance):
        train, train_skipped = _scan_nonempty(splits[1])
        images, skipped, unused = _align_labels(images, list_classes(train)) | train, skipped + train_skipped, []
    else:
        splits = splits[:1]
    name = " and ".join(split.name for split in splits) if layout.val else "all the data"
    other_count = len(unused) + len(layout.ignored)
    # Without a record there is nothing to match, so grouping would only cost time.
    trained = set() if provenance.is_empty else _create_index(images).find_trained_samples(images, provenance)
    val, description = exclude_trained_samples(root, images, trained, provenance, name, other_count, "images")
    skipped_boxes = tuple(box for split in splits for box in split.skipped_boxes)
    return Dataset(root, (), val, list_classes(val), description, tuple(skipped), "", skipped_boxes)


def should_extend_split(val_count: int, train_count: int, provenance: Provenance) -> bool:
    """Whether `val_count` samples are too few to evaluate on, and `provenance` can tell which of the `train_count`
    others are held out too."""
    return provenance.is_complete and val_count < min(_MIN_EVALUATION_SAMPLES, train_count)


def exclude_trained_samples(
    root: Path,
    samples: Collection[Sample],
    trained: set[Sample],
    provenance: Provenance,
    split_name: str,
    other_count: int,
    noun: str,
) -> tuple[tuple[Sample, ...], str]:
    """Return `samples`, which are `split_name` of `root`, without `trained`, and a description that calls them `noun`.
    `other_count` is the number outside that split, and `provenance` the source of `trained`."""
    if not (val := tuple(sample for sample in samples if sample not in trained)):
        raise create_all_trained_error(root, noun)
    notes = [f"{split_name}, {len(val)} of {len(samples) + other_count} {noun}"]
    if trained:
        notes.append(f"{len(trained)} left out because the model was trained or calibrated on them or on copies")
    if other_count:
        notes.append(f"{other_count} are outside that split")
    if not provenance.is_complete:
        notes.append(f"the model has no record of its training {noun}, so these may be among them")
    if len(val) < _MIN_EVALUATION_SAMPLES:
        notes.append(f"{len(val)} are too few for a reliable score")
    return val, "; ".join(notes)


def shuffle_balanced(samples: Iterable[Sample], seed: int) -> tuple[Sample, ...]:
    """Shuffle `samples` by `seed` with the classes interleaved, so that every prefix is as balanced as possible."""
    class_counts: dict[str | None, int] = defaultdict(int)
    sort_keys = {}
    for sample in sorted(samples, key=lambda item: (hash_with_seed(seed, item.label, item.path.name), item.path)):
        class_counts[sample.label] += 1
        sort_keys[sample] = class_counts[sample.label], hash_with_seed(seed, sample.label)
    return tuple(sorted(sort_keys, key=sort_keys.__getitem__))


def _create_index(images: _Images) -> SampleIndex:
    return SampleIndex({sample: SampleIdentity(image.content_hash, (image,)) for sample, image in images.items()})


def _describe_ignored_images(root: Path, paths: Collection[Path]) -> list[str]:
    if not paths or root.is_file():
        return [f"ignored images, in neither split: {len(paths)}"] if paths else []
    parents = (path.parent.relative_to(root).parts[:1] for path in paths if path.is_relative_to(root))
    counts = Counter(f"in {parts[0]}/" if parts else "at the top level" for parts in parents)
    locations = ", ".join(f"{count} {name}" for name, count in counts.most_common(_MAX_NAMED_DIRECTORIES))
    return [f"ignored images, in neither split: {len(paths)} ({locations})"]


def _scan_nonempty(split: Split) -> tuple[_Images, list[SkippedFile]]:
    images, skipped = scan_split(split)
    directory = split.source if split.source.is_dir() else split.source.parent
    if not images:
        hint = "Give a directory of JPEG or PNG images"
        if skipped:
            hint = f"Skipped {len(skipped)}, such as {skipped[0].path.name}: {skipped[0].reason}"
        if split.split_name is not None and split.item_noun == "rows":
            hint += f".\nPaths are relative to the table's directory, {directory.absolute()}"
        raise MobilefitError(f"{split} has no usable images. {hint}.")
    if split.split_name is None and not list_classes(images) and (table := next(directory.glob("[!.]*.csv"), None)):
        logger.info(f"The images in {directory} have no labels. If {table.name} has them, give it as the data.")
    log_skipped_files(f"Skipped {len(skipped)} of {len(images) + len(skipped)} images in {split}", skipped, directory)
    log_skipped_files(f"Skipped {len(split.skipped_boxes)} of the boxes in {split}", split.skipped_boxes, directory)
    return images, skipped


def list_classes(samples: Iterable[Sample]) -> tuple[str, ...]:
    def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if part.isdecimal() else part for part in parts], name

    return tuple(sorted({name for sample in samples for name in sample.classes}, key=get_natural_sort_key))


def _align_labels(val: _Images, classes: tuple[str, ...]) -> _Images:
    """Respell `val`'s labels to match the training `classes` (Roses as roses), or drop them if there are none."""
    if not classes:
        return {replace(sample, label=None): image for sample, image in val.items()}
    labels = {name: classes[index] for name, index in match_classes(list_classes(val), classes).items()}
    return {replace(sample, label=labels.get(sample.label or "", sample.label)): val[sample] for sample in val}
