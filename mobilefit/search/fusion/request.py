"""The validated inputs of a fusion search, checked before any expensive computation."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from mobilefit.data.audio import Spectrogram
from mobilefit.data.modalities import Modalities, Modality, Vector
from mobilefit.data.paired_datasets import PairedDataset, open_paired_dataset
from mobilefit.data.paired_tables import format_columns, read_paired_table
from mobilefit.data.provenance import merge_provenances
from mobilefit.errors import MobilefitError
from mobilefit.networks.fusion import Extractor
from mobilefit.networks.graph import Array
from mobilefit.progress import logger
from mobilefit.search.fusion.config import FusionConfig
from mobilefit.search.fusion.extractors import prepare_modality

_MIN_TRAIN_SAMPLES = 20
_MAX_STATISTICS_SAMPLES = 2000


@dataclass(frozen=True)
class FusionRequest:
    config: FusionConfig
    paired_dataset: PairedDataset
    extractors: tuple[Extractor, ...]

    @classmethod
    def from_config(cls, config: FusionConfig, seed: int) -> FusionRequest:
        specs = [modality.column_spec for modality in config.modalities]
        table = read_paired_table(config.data, specs, config.label)
        prepared = [
            prepare_modality(modality, table.columns[specs[index].name], [row.sources[index] for row in table.rows])
            for index, modality in enumerate(config.modalities)
        ]
        modalities, extractors = zip(*prepared, strict=True)
        provenance = merge_provenances(extractor.provenance for extractor in extractors)
        pairs = open_paired_dataset(table, Modalities(modalities, config.label), seed, provenance)
        _check_sample_counts(pairs)
        for name, columns in table.columns.items():
            logger.info(f"{name} reads {format_columns(columns)}")
        train_samples = pairs.dataset.train
        records = pairs.create_store(train_samples).load(range(len(train_samples))[:_MAX_STATISTICS_SAMPLES])
        members = tuple(_fit_normalization(member, records[member.name]) for member in pairs.modalities.members)
        return cls(config, replace(pairs, modalities=replace(pairs.modalities, members=members)), extractors)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.paired_dataset.dataset.classes

    @property
    def taps_by_modality(self) -> list[range]:
        """Each modality's global tap indices, from shallowest to deepest."""
        tap_counts = (len(extractor.taps) for extractor in self.extractors)
        return [range(*bounds) for bounds in pairwise(accumulate(tap_counts, initial=0))]


def _check_sample_counts(pairs: PairedDataset) -> None:
    dataset = pairs.dataset
    train_samples = dataset.train[: len(dataset.train) - pairs.selection_count]
    if len(train_samples) < _MIN_TRAIN_SAMPLES or not pairs.selection_count or not dataset.val:
        raise MobilefitError(
            f"{dataset.root} has {len(train_samples)} training, {pairs.selection_count} selection and "
            f"{len(dataset.val)} validation samples. At least {_MIN_TRAIN_SAMPLES}, 1 and 1 are required. Add rows."
        )
    if len(dataset.classes) < 2:
        raise MobilefitError(f"Every row of {dataset.root} has the label {dataset.classes[0]!r}. Add a second class.")
    train_labels = {sample.label for sample in train_samples}
    if missing := [name for name in dataset.classes if name not in train_labels]:
        raise MobilefitError(
            f"{len(missing)} of {len(dataset.classes)} classes in {dataset.root} have no training sample, such "
            f"as {missing[0]!r}. Add rows for them, or remove them."
        )


def _fit_normalization(modality: Modality, decoded: Array) -> Modality:
    recipe = modality.recipe
    if isinstance(recipe, Spectrogram):
        recipe = replace(recipe, mean=round(float(decoded.mean()), 3), std=round(float(decoded.std()), 3) or 1.0)
    elif isinstance(recipe, Vector):
        stds = np.where(np.ptp(decoded, axis=0) > 0, decoded.std(0), 1)
        recipe = Vector(tuple(decoded.mean(0).tolist()), tuple(stds.tolist()))
    return replace(modality, recipe=recipe)
