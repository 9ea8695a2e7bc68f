"""Decodes, validates and splits a multimodal dataset."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from mobilefit.cores import get_thread_count
from mobilefit.data.datasets import (
    Dataset,
    exclude_trained_samples,
    list_classes,
    should_extend_split,
    shuffle_balanced,
)
from mobilefit.data.holdout import Holdout, SampleGroups, hold_out_samples, separate_given_splits, split_groups
from mobilefit.data.image_validation import validate_images
from mobilefit.data.modalities import Modalities, Records
from mobilefit.data.paired_tables import ColumnSpec, PairedRow, PairedTable, read_paired_table
from mobilefit.data.provenance import EMPTY_PROVENANCE, UNKNOWN_PROVENANCE, Provenance
from mobilefit.data.sample_index import SampleIdentity, SampleIndex
from mobilefit.data.sample_stores import PairedStore, RecordFile
from mobilefit.data.splits import Sample, SkippedFile, log_skipped_files
from mobilefit.errors import MobilefitError, UnusableFile
from mobilefit.progress import logger, track_progress

_SPLIT_NAMES = ("", "train", "val", "test")
_PREFETCH_ROWS = 128


@dataclass(frozen=True)
class PairedSample(Sample):
    """`path` is the sample's first image, or the table if it has no image."""

    line: int = 0


@dataclass(frozen=True)
class PairedDataset:
    modalities: Modalities
    dataset: Dataset
    """`dataset.train` ends with the selection split. Any prefix of the samples before it is class-balanced."""
    selection_count: int
    record_file: RecordFile

    def create_store(self, samples: Sequence[Sample]) -> PairedStore:
        lines = [sample.line for sample in samples if isinstance(sample, PairedSample)]
        return PairedStore(self.record_file, lines, self.modalities)


def read_modalities_table(path: Path, modalities: Modalities, needs_labels: bool = True) -> PairedTable:
    """Read the columns of `modalities` from the CSV file `path`, as `read_paired_table` does with `needs_labels`."""
    specs = [ColumnSpec(modality.name, modality.kind, modality.columns) for modality in modalities.members]
    return read_paired_table(path, specs, modalities.label_column, needs_labels)


def open_paired_dataset(
    table: PairedTable, modalities: Modalities, seed: int, provenance: Provenance = EMPTY_PROVENANCE
) -> PairedDataset:
    """Decode `table` for `modalities`, and split it into train, selection and evaluation samples.

    Test rows are the evaluation split and val rows the selection split. Without test rows, val rows are the
    evaluation split. A missing split is held out by `seed`. No evaluation sample is one that `provenance` was
    trained on. Raises `MobilefitError` if no train row is usable.
    """
    record_file = RecordFile(modalities.record_dtype)
    index, rows, skipped = _decode_rows(table, table.rows, modalities, record_file)
    splits = {name: [sample for sample in rows if rows[sample].split == name] for name in _SPLIT_NAMES}
    train, val_name = splits[""] or splits["train"], "test" if splits["test"] else "val"
    if not train:
        raise MobilefitError(f"{table.path} has no usable rows whose split is train. Add some, or remove that column.")
    given_selection, holdout = splits["val"] if splits["test"] else [], None
    if splits[val_name]:
        given = Holdout(train + given_selection, splits[val_name], f"the train and {val_name} rows as given")
        holdout = separate_given_splits(index, given, provenance, "samples", partial(_find_copies, index))
    if not holdout:
        groups = _group_rows(index, train, rows, strict_table=table.path)
        holdout = hold_out_samples(table.path, index, groups, seed, provenance, "samples")
    training = [sample for sample in holdout.train if rows[sample].split != "val"]
    if selection := [sample for sample in holdout.train if rows[sample].split == "val"]:
        copies = _find_copies(index, training, selection)
        training = [sample for sample in training if sample not in copies]
        notes = [f"training samples left out as copies of selection samples: {len(copies)}"] if copies else []
        holdout = replace(holdout, notes=(*holdout.notes, *notes))
    else:
        training, selection = split_groups(_group_rows(index, training, rows), index.hashes, seed)
    holdout.log_notes(table.path)
    hashes, val = index.hashes, tuple(holdout.val)
    # Sort by content first: rows without an image share one path, and would keep the table's order.
    ordered = (*shuffle_balanced(sorted(training, key=hashes.__getitem__), seed), *selection)
    contents = ascii([[(sample.label, hashes[sample]) for sample in subset] for subset in (training, selection, val)])
    classes, fingerprint = list_classes([*ordered, *val]), hashlib.sha256(contents.encode()).hexdigest()
    dataset = Dataset(table.path, ordered, val, classes, holdout.describe(), skipped, fingerprint)
    trained_provenance = provenance.merge(index.record_split(ordered, val))
    dataset = replace(dataset, inherited_provenance=provenance, provenance=trained_provenance)
    return PairedDataset(modalities, dataset, len(selection), record_file)


def open_paired_evaluation_dataset(
    table: PairedTable, modalities: Modalities, provenance: Provenance = UNKNOWN_PROVENANCE
) -> PairedDataset:
    """Decode `table`'s test rows for `modalities`, or else its val rows, or else all rows, as the `val` split.
    Rows that `provenance` was trained on are left out."""
    record_file, split_names = RecordFile(modalities.record_dtype), {row.split for row in table.rows}
    split = next(name for name in reversed(_SPLIT_NAMES) if name in split_names)
    rows = [row for row in table.rows if row.split == split]
    if should_extend_split(len(rows), len(table.rows) - len(rows), provenance):
        split, rows = "", list(table.rows)
    index, samples, skipped = _decode_rows(table, rows, modalities, record_file)
    name, other_count = f"the {split} rows" if split else "all the data", len(table.rows) - len(rows)
    trained = index.find_trained_samples(samples, provenance)
    val, description = exclude_trained_samples(table.path, samples, trained, provenance, name, other_count, "samples")
    dataset = Dataset(table.path, (), val, list_classes(val), description, skipped, "")
    return PairedDataset(modalities, dataset, 0, record_file)


def _group_rows(
    index: SampleIndex, samples: Sequence[Sample], rows: Mapping[Sample, PairedRow], strict_table: Path | None = None
) -> SampleGroups:
    """Group the `samples` that share a file or have near-duplicate images, so that neither leaks across a split.

    If shared files link over 20%, that is an error if `strict_table` is given. A selection split is still useful
    without grouping.
    """

    def list_files(sample: Sample) -> list[Path]:
        return [source for source in rows[sample].sources if isinstance(source, Path)]

    file_groups = index.group_samples(samples, list_files, link_images=False)
    if (max_group_size := max(Counter(file_groups.values()).values(), default=0)) <= max(len(samples) / 5, 1):
        return index.group_samples(samples, list_files)
    if strict_table:
        raise MobilefitError(
            f"{max_group_size} of the {len(samples)} rows of {strict_table} are linked by shared files, so "
            "held-out rows would leak into training.\nAdd a `split` column of train and test."
        )
    return {sample: index.hashes[sample] for sample in samples}


def _find_copies(index: SampleIndex, samples: Sequence[Sample], originals: Sequence[Sample]) -> set[Sample]:
    """If images link a whole class to `originals`, rows reuse them by design, and only identical rows are copies."""
    copies = index.find_copies(samples, originals)
    if list_classes(sample for sample in samples if sample not in copies) == list_classes(samples):
        return copies
    hashes = {index.hashes[sample] for sample in originals}
    identical = {sample for sample in samples if index.hashes[sample] in hashes}
    if shared_count := len(copies - identical):
        logger.info(
            f"{shared_count} training rows share an image with another split. They are kept: a class needs them."
        )
    return identical


def _decode_rows(
    table: PairedTable, rows: Sequence[PairedRow], modalities: Modalities, record_file: RecordFile
) -> tuple[SampleIndex, dict[Sample, PairedRow], tuple[SkippedFile, ...]]:
    """Write the usable `rows` to `record_file`. Return their index, their rows by sample, and the skipped files."""
    hashes: dict[Sample, str] = {}
    row_by_sample: dict[Sample, PairedRow] = {}
    skipped, directory = list(table.incomplete_rows), table.path.parent
    image_indices = [index for index, modality in enumerate(modalities.members) if modality.kind == "image"]
    records = _iterate_records(rows, modalities)
    for row, record in zip(track_progress(rows, f"Reading {table.path.name}"), records, strict=True):
        if isinstance(record, SkippedFile):
            skipped.append(record)
            continue
        record_file.write([row.line], record)
        path = Path(str(row.sources[image_indices[0]])) if image_indices else table.path
        sample = PairedSample(path, row.label, line=row.line)
        hashes[sample], row_by_sample[sample] = hashlib.sha256(record.tobytes()).hexdigest(), row
    if not hashes:
        raise MobilefitError(
            f"{table.path} has no usable rows. For example, {skipped[-1].path}: {skipped[-1].reason}.\n"
            f"Paths are relative to the table's directory, {directory.absolute()}."
        )
    summary = f"Skipped {len(skipped)} of {len(hashes) + len(skipped)} samples in {table.path}"
    log_skipped_files(summary, skipped, directory)
    # Signatures come from whole files, not from the records, so that they do not depend on a model's preprocessing.
    paths = {sample: [Path(str(row.sources[i])) for i in image_indices] for sample, row in row_by_sample.items()}
    unique_paths = list(dict.fromkeys(chain(*paths.values())))
    results = dict(zip(unique_paths, validate_images(unique_paths, f"the images of {table.path}"), strict=True))
    identities = {
        sample: SampleIdentity(content_hash, tuple(filter(None, (results[path].identity for path in paths[sample]))))
        for sample, content_hash in hashes.items()
    }
    return SampleIndex(identities), row_by_sample, tuple(skipped)


def _iterate_records(rows: Sequence[PairedRow], modalities: Modalities) -> Iterator[Records | SkippedFile]:
    """Decode on several threads, since small files are I/O-bound."""

    def decode_row(row: PairedRow) -> Records | SkippedFile:
        try:
            return modalities.decode(row.sources)
        except UnusableFile as error:
            return SkippedFile(error.path, f"{error.reason} (line {row.line})")

    with ThreadPoolExecutor(get_thread_count()) as executor:
        yield from executor.map(decode_row, rows, buffersize=_PREFETCH_ROWS)
