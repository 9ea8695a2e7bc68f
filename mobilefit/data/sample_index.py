"""Which samples of a dataset are copies of one another, or of those that a network was trained on."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobilefit.data.image_validation import ImageIdentity
from mobilefit.data.near_duplicates import (
    SIGNATURE_DTYPE,
    find_components,
    group_signatures,
    match_signatures,
    shrink_radii,
)
from mobilefit.data.provenance import Provenance, encode_digests
from mobilefit.data.splits import Sample


class SampleIdentity(NamedTuple):
    content_hash: str
    images: tuple[ImageIdentity, ...]
    """One for each image input."""


class SampleIndex:
    """Results depend on the samples' content and labels, and not on their paths or order."""

    def __init__(self, identities: Mapping[Sample, SampleIdentity]) -> None:
        self.hashes = {sample: identity.content_hash for sample, identity in identities.items()}
        labels: dict[ImageIdentity, str | None] = {}
        for sample in sorted(identities, key=lambda sample: sample.label or ""):
            for image in identities[sample].images:
                labels.setdefault(image, sample.label)
        images = sorted(labels)
        signatures = np.frombuffer(bytes.fromhex("".join(image.signature for image in images)), SIGNATURE_DTYPE)
        groups, self._signatures, self._is_uniform = group_signatures(signatures, [labels[image] for image in images])
        self._image_groups: list[int] = groups.tolist()
        index_by_image = {image: index for index, image in enumerate(images)}
        self._image_indices = {
            sample: [index_by_image[image] for image in identity.images] for sample, identity in identities.items()
        }

    def group_samples(
        self,
        samples: Collection[Sample],
        get_links: Callable[[Sample], Iterable[Hashable]] = lambda _: (),
        *,
        link_images: bool = True,
    ) -> dict[Sample, str]:
        """Map each of `samples` to the largest content hash in its group. Samples with a common item in `get_links`
        are in one group, and so, with `link_images`, are those with near-duplicate images."""
        hashes = sorted({self.hashes[sample] for sample in samples}, reverse=True)
        nodes = {content_hash: node for node, content_hash in enumerate(hashes)}
        node_by_link: dict[Hashable, int] = {}
        edges = []
        for sample in samples:
            node = nodes[self.hashes[sample]]
            links = (*get_links(sample), *(self._get_image_groups(sample) if link_images else ()))
            edges += [(node, other) for link in links if (other := node_by_link.setdefault(link, node)) != node]
        components = find_components(len(nodes), *np.array(edges, np.intp).reshape(-1, 2).T)
        return {sample: hashes[components[nodes[self.hashes[sample]]]] for sample in samples}

    def count_uniform_samples(self, samples: Iterable[Sample]) -> int:
        """Count the `samples` whose images all belong to classes that are too uniform to tell copies apart."""
        return sum(
            bool(indices and self._is_uniform[indices].all()) for indices in map(self._image_indices.get, samples)
        )

    def find_trained_samples(self, samples: Collection[Sample], provenance: Provenance) -> set[Sample]:
        """Return the `samples` that are among those that `provenance` was trained on, or near-duplicates of them."""
        indices = self._list_image_indices(samples)
        is_matched = match_signatures(self._signatures[indices], provenance.trained_signatures)
        matched_indices = {index for index, matched in zip(indices, is_matched, strict=True) if matched}
        is_identical = np.isin(self._encode_digests(samples), provenance.trained_digests)
        return {
            sample
            for sample, identical in zip(samples, is_identical, strict=True)
            if identical or not matched_indices.isdisjoint(self._image_indices[sample])
        }

    def find_held_out_samples(self, samples: Collection[Sample], provenance: Provenance) -> set[Sample]:
        is_held_out = np.isin(self._encode_digests(samples), provenance.held_out_digests)
        return {sample for sample, held_out in zip(samples, is_held_out, strict=True) if held_out}

    def find_copies(self, samples: Iterable[Sample], originals: Collection[Sample]) -> set[Sample]:
        """Return the `samples` that equal one of `originals`, or that have an image in the same group as one."""
        hashes = {self.hashes[sample] for sample in originals}
        groups = {group for sample in originals for group in self._get_image_groups(sample)}
        return {
            sample
            for sample in samples
            if self.hashes[sample] in hashes or not groups.isdisjoint(self._get_image_groups(sample))
        }

    def record_split(self, train: Collection[Sample], val: Collection[Sample]) -> Provenance:
        """Return the provenance of training on `train`. No sample of `val` matches it."""
        signatures = shrink_radii(*(self._signatures[self._list_image_indices(subset)] for subset in (train, val)))
        return Provenance(self._encode_digests(train), signatures, self._encode_digests(val))

    def _get_image_groups(self, sample: Sample) -> list[int]:
        return [self._image_groups[index] for index in self._image_indices[sample]]

    def _list_image_indices(self, samples: Iterable[Sample]) -> list[int]:
        return sorted({index for sample in samples for index in self._image_indices[sample]})

    def _encode_digests(self, samples: Iterable[Sample]) -> NDArray[np.uint64]:
        return encode_digests(self.hashes[sample] for sample in samples)
