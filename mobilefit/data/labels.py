"""ImageNet's class names, and matching a dataset's classes to a model's outputs by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources

_INDEX_PREFIX = re.compile(r"(?P<index>\d{1,6})[ :,;.)-]+(?P<name>\D.*)")
_WORDNET_PREFIX = re.compile(r"(?P<id>n\d{8})[ :,;]+(?P<name>.+)")


def get_imagenet_labels() -> tuple[str, ...]:
    """Return the 1,000 short class names in output order. "crane" and "maillot" each occur twice."""
    return tuple(words[0] for _, *words in _load_synsets())


def match_classes(classes: Iterable[str], labels: Sequence[str]) -> dict[str, int]:
    """Map each of `classes` to its index in the model's `labels`. Unknown and ambiguous names are omitted."""
    exact = _index_by_name([label] for label in labels)
    normalized = _index_by_name([normalize_label(label)] for label in labels)
    rows = _load_synsets() if tuple(labels) == get_imagenet_labels() else None
    synonyms = _index_by_name(
        (map(normalize_label, [*row, ", ".join(row[1:])]) for row in rows) if rows else map(_list_synonyms, labels)
    )
    class_indices, unprefixed = {}, {}
    for name in classes:
        key = normalize_label(name)
        if len(indices := exact.get(name) or normalized.get(key) or synonyms.get(key, set())) == 1:
            (class_indices[name],) = indices
        elif (match := _INDEX_PREFIX.fullmatch(key)) and len(indices := normalized.get(match["name"], set())) == 1:
            unprefixed[name] = (index := min(indices)), int(match["index"]) - index
    # The class "0 red" is the label "red" only if the numbers of all such classes are output indices, from 0 or 1.
    if {offset for _, offset in unprefixed.values()} in ({0}, {1}):
        class_indices |= {name: index for name, (index, _) in unprefixed.items()}
    return class_indices


def _list_synonyms(label: str) -> list[str]:
    """The other names in a `label` such as "0 red" or "n01440764 tench, Tinca tinca"."""
    name = normalize_label(label)
    if match := _INDEX_PREFIX.fullmatch(name):
        name = match["name"]
    if match := _WORDNET_PREFIX.fullmatch(name):
        return [name, match["id"], match["name"], *match["name"].split(", ")]
    return [name, *name.split(", ")]


def _index_by_name(names_per_output: Iterable[Iterable[str]]) -> dict[str, set[int]]:
    indices = defaultdict(set)
    for index, names in enumerate(names_per_output):
        for name in names:
            indices[name].add(index)
    return indices


def normalize_label(name: str) -> str:
    """Normalize the Unicode form, case, underscores and whitespace of the class `name`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


@cache
def _load_synsets() -> list[list[str]]:
    """Return each class as its WordNet ID followed by its names."""
    table = resources.files("mobilefit.data").joinpath("imagenet_classes.tsv").read_text("utf-8")
    return [line.split("\t") for line in table.splitlines() if not line.startswith("#")]
