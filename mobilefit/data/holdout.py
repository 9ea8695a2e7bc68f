"""Chooses validation samples, such that no copy of one is trained on, now or by an earlier run."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mobilefit.data.provenance import Provenance
from mobilefit.data.sample_index import SampleIndex
from mobilefit.data.splits import Sample
from mobilefit.errors import MobilefitError, format_option
from mobilefit.progress import logger

HOLD_OUT_DIVISOR = 5

type SampleGroups = Mapping[Sample, str]
"""Maps each sample to a key that its copies share."""


@dataclass(frozen=True)
class Holdout:
    train: list[Sample]
    val: list[Sample]
    method: str
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        return "; ".join((self.method, *self.notes))

    def log_notes(self, root: Path) -> None:
        if self.notes:
            logger.info(f"Split of {root}: {self.describe()}.")


def hold_out_samples(
    root: Path, index: SampleIndex, groups: SampleGroups, seed: int, provenance: Provenance, noun: str
) -> Holdout:
    """Hold out 20% of `groups` by `seed`: first those that `provenance` held out, and none that it was trained on.

    `index` has their hashes. Messages name `root`, and call the samples `noun`.
    """
    trained = index.find_trained_samples(groups, provenance)
    preferred = index.find_held_out_samples(groups, provenance)
    train, val = split_groups(groups, index.hashes, seed, trained, preferred)
    if trained and not val:
        raise create_all_trained_error(root, noun)
    method = f"{len(val)} of {len(groups)} {noun} {'held out' if provenance.is_complete else 'chosen'} by content hash"
    group_sizes = Counter(groups.values())
    sizes = [size for size in group_sizes.values() if size > 1]
    notes = [f"{sum(sizes)} near-duplicate {noun} in {len(sizes)} groups, each kept on one side"] if sizes else []
    if trained:
        notes.append(f"{len(trained)} {noun} that the model was trained on were not eligible")
    if reused_count := len(preferred.intersection(val)):
        notes.append(f"{reused_count} were held out by an earlier run too")
    if uniform_count := index.count_uniform_samples(val):
        notes.append(
            f"{uniform_count} are of classes whose images are nearly all alike, so only the closest copies were "
            "grouped: if such a class is one burst or video, add another"
        )
    return Holdout(train, val, f"{method}, seed {seed}", (*notes, *_list_provenance_notes(provenance, noun)))


def separate_given_splits(
    index: SampleIndex, given: Holdout, provenance: Provenance, noun: str, find_copies: Callable[..., set[Sample]]
) -> Holdout | None:
    """Remove from `given.val` what `provenance` was trained on, and from `given.train` what `find_copies` finds of
    the rest. Return None if no validation sample remains. Notes call the samples `noun`."""
    trained = index.find_trained_samples(given.val, provenance)
    if not (val := [sample for sample in given.val if sample not in trained]):
        logger.info(f"The model was trained on all {len(trained)} validation {noun}, so others are held out instead.")
        return None
    copies = find_copies(given.train, val)
    notes = [f"validation {noun} left out because the model was trained on them: {len(trained)}"] if trained else []
    notes += [f"training {noun} left out as copies of validation {noun}: {len(copies)}"] if copies else []
    train = [sample for sample in given.train if sample not in copies]
    return Holdout(train, val, given.method, (*notes, *_list_provenance_notes(provenance, noun)))


def create_all_trained_error(root: Path, noun: str) -> MobilefitError:
    return MobilefitError(
        f"All {noun} in {root} were used to train or calibrate the model, or are near-duplicates of those, so none "
        f"can validate it.\nPass {format_option('data')} with the {noun} that were held out then, or with new ones."
    )


def _list_provenance_notes(provenance: Provenance, noun: str) -> list[str]:
    note = f"the model has no record of its training {noun}, so the validation {noun} may be among them"
    return [] if provenance.is_complete else [note]


def split_groups(
    groups: SampleGroups,
    hashes: Mapping[Sample, str],
    seed: int,
    ineligible: Collection[Sample] = (),
    preferred: Collection[Sample] = (),
) -> tuple[list[Sample], list[Sample]]:
    """Split `groups` into training samples and 20% of each class, by `seed` and content `hashes` alone.

    A group with a sample in `ineligible` is never held out, and one with a sample in `preferred` is held out first.
    """
    label_by_hash: dict[str, str] = {}
    for sample in sorted(groups, key=lambda sample: sample.label or ""):
        label_by_hash.setdefault(hashes[sample], sample.label or "")
    class_sizes, key_by_hash = Counter(label_by_hash.values()), {hashes[sample]: groups[sample] for sample in groups}
    label_by_key: dict[str, str] = {}  # A group with several labels counts toward the rarest.
    for content_hash, label in sorted(label_by_hash.items(), key=lambda item: class_sizes[item[1]]):
        label_by_key.setdefault(key_by_hash[content_hash], label)
    keys_by_label = defaultdict(list)
    for key in sorted(label_by_key, key=lambda key: hash_with_seed(seed, key)):
        keys_by_label[label_by_key[key]].append(key)
    sizes, ineligible_keys = Counter(key_by_hash.values()), {groups[sample] for sample in ineligible}
    preferred_keys = {groups[sample] for sample in preferred} - ineligible_keys

    held_out: set[str] = set()
    small_class_keys = []  # Small classes share one quota. A class's last group is held out last.
    for keys in keys_by_label.values():
        if len(keys) > 1 and sum(sizes[key] for key in keys) >= HOLD_OUT_DIVISOR:
            held_out.update(_select_groups(keys, sizes, ineligible_keys, preferred_keys))
        else:
            for rank, key in enumerate(keys):
                order = key not in preferred_keys, key == keys[-1], rank, hash_with_seed(seed, key)
                small_class_keys.append((*order, key))
    min_count = 1 if not held_out and len(small_class_keys) > 1 else 0
    count = max(min_count, round(len(small_class_keys) / HOLD_OUT_DIVISOR))
    held_out.update([key for *_, key in sorted(small_class_keys) if key not in ineligible_keys][:count])
    train = [sample for sample, key in groups.items() if key not in held_out]
    return train, [sample for sample, key in groups.items() if key in held_out]


def _select_groups(
    keys: Sequence[str], sizes: Mapping[str, int], ineligible: set[str], preferred: set[str]
) -> list[str]:
    """Select among one class's `keys`, in order, the groups that bring the total size closer to the quota."""
    class_size = sum(sizes[key] for key in keys)
    selected = [key for key in keys if key in preferred]
    if (total := sum(sizes[key] for key in selected)) > class_size / 2:  # The data is mostly an old validation split.
        selected, total, preferred = [], 0, set()
    candidates = [key for key in keys if key not in ineligible and key not in preferred]
    # At least half of the new samples remain for training.
    quota = min(round(class_size / HOLD_OUT_DIVISOR), total + math.ceil(sum(sizes[key] for key in candidates) / 2))
    for key in candidates:
        if total + sizes[key] / 2 <= quota:
            selected.append(key)
            total += sizes[key]
    return selected or sorted(candidates, key=sizes.__getitem__)[:1]


def hash_with_seed(seed: int, *names: str | None) -> bytes:
    """Return a pseudorandom sort key that is the same on every machine and Python version."""
    return hashlib.sha256(ascii((seed, *names)).encode()).digest()
