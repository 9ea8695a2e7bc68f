"""Finds resized, re-encoded and slightly shifted copies of images, in time linear in their number.

A perceptual hash proposes pairs. It ignores color and is unstable on flat images, so a sketch verifies them: a random
projection of a thumbnail, which preserves the distances between thumbnails but is too short to reconstruct one.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mobilefit.data.preprocess import Stretch

type Signatures = NDArray[np.void]
type Indices = NDArray[np.intp]

_SKETCH_SIZE = 24
SIGNATURE_DTYPE = np.dtype([("hash", "<u8"), ("sketch", "<f2", _SKETCH_SIZE), ("radius", "<f2")])
"""`radius` is the largest distance of a near-duplicate, in RMS gray levels. Checkpoints store signatures, so their
layout and computation are a file format."""
SIGNATURE_PREPROCESS = Stretch(32, 1.0, "bicubic", (0, 0, 0), (1, 1, 1))

_THUMBNAIL_SIZE = 8
_CONTRAST_FRACTION = 0.5
_MAD_TO_STD, _MIN_CONTRAST_RATIO = 1.4826, 0.2
_CLASS_DISPERSION_FRACTION = 0.25
_MAX_HASH_DISTANCE = 12
_HASH_EXEMPT_FRACTION = 0.25
"""Within this fraction of the radius, the hashes need not agree."""
_HASH_TABLE_COUNT, _SKETCH_TABLE_COUNT = 32, 8
_WINDOW_OFFSETS = range(-3, 4)
_DISPERSION_SAMPLE_COUNT = 64
_MIN_CLASS_SIZE = 10
_MAX_GROUP_FRACTION = 0.85
_MAX_RADIUS_HALVINGS = 6


class Grouping(NamedTuple):
    groups: Indices
    """For each image, the lowest index that a chain of near-duplicates connects it to."""
    signatures: Signatures
    """With the radii that were used."""
    is_uniform: NDArray[np.bool_]
    """Whether the image's class is so uniform that most of it would otherwise have been one group."""


def compute_signature(pixels: NDArray[np.uint8]) -> bytes:
    """Return one `SIGNATURE_DTYPE` record for `pixels`, an image decoded with `SIGNATURE_PREPROCESS`."""
    import imagehash

    perceptual_hash = np.packbits(imagehash.phash(Image.fromarray(pixels)).hash).view("<u8")[0]
    factor = len(pixels) // _THUMBNAIL_SIZE
    thumbnail = pixels.reshape(_THUMBNAIL_SIZE, factor, _THUMBNAIL_SIZE, factor, 3).mean((1, 3)) - 128
    std = np.sqrt(thumbnail.var((0, 1)).mean())
    # Distinct drawings on a flat background differ little, and have a low median absolute deviation.
    robust_std = _MAD_TO_STD * np.median(np.abs(pixels - np.median(pixels, (0, 1))).max(2))
    contrast = np.clip(robust_std, _MIN_CONTRAST_RATIO * std, std)
    sketch = _create_projection() @ thumbnail.ravel()
    return np.array((perceptual_hash, sketch, _CONTRAST_FRACTION * contrast), SIGNATURE_DTYPE).tobytes()


def group_signatures(signatures: Signatures, labels: Sequence[str | None]) -> Grouping:
    """Group the near-duplicates among `signatures`, which must be in a pseudorandom order.

    Images that are all alike, such as digits or products on one background, are not copies. So radii shrink with
    the dispersion of their class in `labels`, and until no group holds nearly all of a class.
    """
    signatures, classes = signatures.copy(), _list_class_members(labels)
    radii, is_uniform = signatures["radius"], np.zeros(len(signatures), bool)
    for members in classes:
        dispersion = _measure_dispersion(signatures[members] if len(members) >= _MIN_CLASS_SIZE else signatures)
        is_uniform[members] = dispersion < np.median(radii[members])
        radii[members] = np.minimum(radii[members], np.float32(_CLASS_DISPERSION_FRACTION * dispersion))
    first, second = _find_pairs(signatures, signatures)
    first, second = first[first != second], second[first != second]
    distances = _compute_distances(signatures, first, second)
    for halving_count in range(_MAX_RADIUS_HALVINGS + 1):
        is_linked = distances < np.minimum(radii[first], radii[second])
        groups = find_components(len(signatures), first[is_linked], second[is_linked])
        if not (collapsed := [members for members in classes if _is_collapsed(groups[members])]):
            break
        radii[np.concatenate(collapsed)] *= 0.5 if halving_count < _MAX_RADIUS_HALVINGS - 1 else 0
        is_uniform[np.concatenate(collapsed)] = True
    return Grouping(groups, signatures, is_uniform)


def match_signatures(queries: Signatures, references: Signatures) -> NDArray[np.bool_]:
    """Return whether each of `queries` is within the radius of one of `references`."""
    is_matched = np.zeros(len(queries), bool)
    is_matched[_find_pairs(queries, references)[0]] = True
    return is_matched


def shrink_radii(references: Signatures, distinct: Signatures) -> Signatures:
    """Return `references` with radii that exclude the images `distinct`."""
    first, second = _find_pairs(distinct, references)
    distances = _compute_distances(np.concatenate([distinct, references]), first, second + len(distinct))
    references = references.copy()
    np.minimum.at(
        references["radius"], second, (0.99 * distances).astype(np.float16)
    )  # Rounding must not include them.
    return references


def find_components(count: int, first: Indices, second: Indices) -> Indices:
    """Return the lowest index in the component of each of `count` nodes, with edges from `first` to `second`."""
    if not len(first):  # Skip SciPy's slow import.
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, components = connected_components(coo_array((np.ones(len(first), bool), (first, second)), (count, count)), False)
    lowest_indices: Indices = np.unique(components, return_index=True)[1][components]
    return lowest_indices


def _find_pairs(queries: Signatures, references: Signatures) -> tuple[Indices, Indices]:
    """Each index table sorts the references by a key, and a query is compared with a fixed number around its own key.
    So a bucket of many equal hashes costs no more than any other."""
    pairs = np.empty(0, np.intp)
    if len(queries) and len(references):
        signatures = np.concatenate([queries, references])
        hashes, sketches = signatures["hash"].copy(), signatures["sketch"].astype(np.float32)
        radii, query_count = signatures["radius"].astype(np.float32), len(queries)
        for keys, is_hash_table in _generate_keys(hashes, sketches):
            order = np.argsort(keys[query_count:], stable=True) + query_count
            positions = np.searchsorted(keys[order], keys[:query_count])
            first = np.tile(np.arange(query_count), len(_WINDOW_OFFSETS))
            second = order.take(np.add.outer(_WINDOW_OFFSETS, positions).ravel(), mode="clip")
            hashes_agree = np.bitwise_count(hashes[first] ^ hashes[second]) <= _MAX_HASH_DISTANCE
            if is_hash_table:
                first, second, hashes_agree = first[hashes_agree], second[hashes_agree], hashes_agree[hashes_agree]
            limits = radii[second] * np.where(hashes_agree, 1, _HASH_EXEMPT_FRACTION)
            is_near = _compute_rms(sketches[first] - sketches[second]) < limits
            pairs = np.union1d(pairs, first[is_near] * len(references) + second[is_near] - query_count)
    return np.divmod(pairs, max(len(references), 1))


def _generate_keys(hashes: NDArray[np.uint64], sketches: NDArray[np.float32]) -> Iterator[tuple[NDArray[Any], bool]]:
    """A key is 32 sampled bits of the hash, or the signs of the centered sketch, with a sketch value to break ties."""
    hash_bits = np.unpackbits(hashes.view(np.uint8).reshape(-1, 8), axis=1)
    sketch_bits = sketches > np.median(sketches, 0)
    for table in range(_HASH_TABLE_COUNT + _SKETCH_TABLE_COUNT):
        bits = hash_bits if table < _HASH_TABLE_COUNT else sketch_bits
        columns = np.resize(np.argsort(_generate_bytes(f"table {table}", bits.shape[1]), stable=True), 32)
        prefixes = np.ascontiguousarray(np.packbits(bits[:, columns], axis=1)).view(">u4").ravel()
        yield prefixes * 4096.0 + sketches[:, table % _SKETCH_SIZE].astype(np.float64), bits is hash_bits


def _list_class_members(labels: Sequence[str | None]) -> list[Indices]:
    """Small classes have no statistics of their own, so they form one class."""
    _, classes, counts = np.unique([label or "" for label in labels], return_inverse=True, return_counts=True)
    classes = np.where(counts[classes] < _MIN_CLASS_SIZE, -1, classes)
    order = np.argsort(classes, stable=True)
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else []


def _measure_dispersion(signatures: Signatures) -> float:
    """The upper quartile of the pairwise distances, which is between different scenes even if there are only two."""
    first, second = np.triu_indices(min(len(signatures), _DISPERSION_SAMPLE_COUNT), 1)
    distances = _compute_distances(signatures, first, second)
    return float(np.quantile(distances, 0.75)) if len(signatures) >= _MIN_CLASS_SIZE else np.inf


def _is_collapsed(groups: Indices) -> bool:
    max_group_size = np.unique(groups, return_counts=True)[1].max()
    return bool(len(groups) >= _MIN_CLASS_SIZE and max_group_size > _MAX_GROUP_FRACTION * len(groups))


def _compute_distances(signatures: Signatures, first: Indices, second: Indices) -> NDArray[np.float32]:
    return _compute_rms(np.subtract(signatures["sketch"][first], signatures["sketch"][second], dtype=np.float32))


def _compute_rms(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    rms: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", rows, rows) / _SKETCH_SIZE)
    return rms


@cache
def _create_projection() -> NDArray[np.float64]:
    value_count = 3 * _THUMBNAIL_SIZE**2
    signs: NDArray[np.float64] = np.where(_generate_bytes("projection", _SKETCH_SIZE * value_count) < 128, -1.0, 1.0)
    return signs.reshape(_SKETCH_SIZE, value_count) / math.sqrt(value_count)


def _generate_bytes(seed: str, count: int) -> NDArray[np.uint8]:
    """Pseudorandom bytes that, unlike NumPy's generators, are the same in every version."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count), np.uint8)
