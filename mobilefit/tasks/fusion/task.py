"""The fusion task: it differs from classification only in its inputs."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.data.audio import Spectrogram
from mobilefit.data.datasets import Dataset
from mobilefit.data.modalities import MAX_MODALITIES, Modality, ModalitySource, Records, Vector
from mobilefit.data.paired_datasets import (
    PairedDataset,
    open_paired_dataset,
    open_paired_evaluation_dataset,
    read_modalities_table,
)
from mobilefit.data.paired_tables import parse_number
from mobilefit.data.preprocess import Preprocess
from mobilefit.data.provenance import EMPTY_PROVENANCE, UNKNOWN_PROVENANCE, Provenance
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.network import Network
from mobilefit.networks.task_spec import FusionSpec
from mobilefit.progress import track_progress
from mobilefit.tasks.classification.evaluation import ClassificationEvaluation, ClassPrediction, rank_classes
from mobilefit.tasks.classification.metrics import softmax
from mobilefit.tasks.classification.task import ClassificationTask
from mobilefit.tasks.inference import ModelRunner, PredictOptions
from mobilefit.tasks.splits import UNKNOWN_CLASS, DatasetSplits, covers_classes
from mobilefit.tasks.synthetic_inputs import SampleInput, create_sample_png, create_test_pattern, write_temporary_files

SAMPLE_FILE_NAMES = tuple(f"sample_{i + 1}.{suffix}" for i in range(MAX_MODALITIES) for suffix in ("png", "wav"))


@dataclass(frozen=True, kw_only=True)
class _PairedDataset(Dataset):
    pairs: PairedDataset


class FusionTask(ClassificationTask):
    spec: FusionSpec
    spec_type = FusionSpec
    name = "fusion"
    calibration_source = "samples"
    quantizers = ("mobilefit",)

    def open_dataset(self, path: Path, seed: int, provenance: Provenance = EMPTY_PROVENANCE) -> Dataset:
        table = read_modalities_table(path, self.spec.modalities)
        pairs = open_paired_dataset(table, self.spec.modalities, seed, provenance)
        return _PairedDataset(**vars(pairs.dataset), pairs=pairs)

    def open_evaluation_dataset(self, path: Path, provenance: Provenance = UNKNOWN_PROVENANCE) -> Dataset:
        table = read_modalities_table(path, self.spec.modalities)
        pairs = open_paired_evaluation_dataset(table, self.spec.modalities, provenance)
        return _PairedDataset(**vars(pairs.dataset), pairs=pairs)

    def open_splits(self, network: Network, path: Path, seed: int) -> DatasetSplits:
        table = read_modalities_table(path, self.spec.modalities, False)
        pairs = open_paired_dataset(table, self.spec.modalities, seed, network.provenance)
        dataset = pairs.dataset
        if dataset.classes and not covers_classes(network.labels, dataset.train + dataset.val):
            hint = "Set it as the configuration's `data:`, and run `mobilefit fuse` again."
            raise MobilefitError(f"{path} has classes that {network.name} lacks. {hint}")
        if not dataset.val:
            raise MobilefitError(f"{dataset.root} leaves no sample to validate the model on. Add more rows.")
        return DatasetSplits(dataset, pairs.create_store(dataset.train), pairs.create_store(dataset.val), dataset.train)

    def adapt_dataset(self, dataset: Dataset, labels: tuple[str, ...], seed: int) -> Dataset:
        # Each model may preprocess the samples differently.
        return self.open_dataset(super().adapt_dataset(dataset, labels, seed).root, seed, dataset.inherited_provenance)

    def require_synthetic_calibration(self, network: Network) -> None:
        raise MobilefitError(
            f"int8 needs samples to calibrate {network.name} on. Give its CSV file as {format_option('data')}."
        )

    def create_check_records(self, network: Network, sample_count: int) -> Records:
        records, rng = np.empty(sample_count, self.spec.modalities.record_dtype), np.random.default_rng(0)
        for modality in self.spec.modalities.members:
            name, preprocess = modality.name, modality.recipe
            if isinstance(preprocess, Preprocess):
                records[name] = create_test_pattern(preprocess.size, sample_count)
            else:
                records[name] = rng.normal(preprocess.mean, preprocess.std, records[name].shape)
        return records

    def create_sample_input(self, network: Network) -> SampleInput:
        files, sources = dict[str, bytes](), list[str | tuple[float, ...]]()
        for number, preprocess in enumerate((modality.recipe for modality in self.spec.modalities.members), 1):
            if isinstance(preprocess, Vector):  # Within one std of each mean.
                values = preprocess.mean + np.cos(np.arange(len(preprocess.std))) * preprocess.std
                sources.append(tuple(values.tolist()))
            elif isinstance(preprocess, Preprocess):
                sources.append(name := f"sample_{number}.png")
                files[name] = create_sample_png(preprocess)
            else:
                sources.append(name := f"sample_{number}.wav")
                files[name] = _create_sample_wav(preprocess)
        with write_temporary_files(files) as directory:
            records = self.spec.modalities.decode([directory / s if isinstance(s, str) else s for s in sources])
        return SampleInput(files, {"image": None, "sources": sources}, records)

    def get_snippet_variables(self, network: Network) -> dict[str, Any]:
        return {"modalities": self.spec.modalities.members}

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> ClassificationEvaluation:
        assert isinstance(dataset, _PairedDataset)
        if ((ground_truth := self.encode_labels(dataset.val, model.labels)) == UNKNOWN_CLASS).all():
            raise MobilefitError(f"No row of {dataset.root} has a class of this model, such as '{model.labels[-1]}'.")
        scores = model.run_batches(
            track_progress(dataset.pairs.create_store(dataset.val).get_batches(256), "Classifying")
        )
        return ClassificationEvaluation.from_scores(
            scores, ground_truth, model.labels, dataset, model.describe_runtime(), None
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ClassPrediction, ...]:
        """`inputs` is one sample, as `name=path` or `name=1.5,2` for each modality."""
        modalities, values = self.spec.modalities.members, dict(text.partition("=")[::2] for text in inputs)
        if len(inputs) != len(modalities) or values.keys() != {m.name for m in modalities} or options.top < 1:
            usage = " ".join(f"{m.name}={'NUMBERS' if m.kind == 'vector' else 'PATH'}" for m in modalities)
            raise MobilefitError(
                f"This model takes one of each modality. Give {usage}, and a {format_option('top')} of 1 or more."
            )
        records = self.spec.modalities.decode([_parse_source(m, values[m.name]) for m in modalities])
        (scores,) = model.run_batches([records], worker_count=1)
        return (ClassPrediction(None, rank_classes(model.labels, scores, softmax(scores), options.top)),)


def _parse_source(modality: Modality, text: str) -> ModalitySource:
    if modality.kind != "vector":
        return Path(text).expanduser()
    try:
        numbers = tuple(map(parse_number, text.strip("[]() ").replace(",", " ").split()))
    except ValueError as error:
        raise MobilefitError(f"In {modality.name}, {error}.") from None
    if len(numbers) != len(modality.columns):
        raise MobilefitError(f"{modality.name} takes {len(modality.columns)} numbers, not {len(numbers)}.")
    return numbers


def _create_sample_wav(spectrogram: Spectrogram) -> bytes:
    """A chirp plus noise, longer than the input, to expose wrong cropping or a wrong frequency scale."""
    import soundfile

    time = np.linspace(0, 1, spectrogram.length * 5 // 4)
    wave = 0.5 * time * np.sin(0.2 * np.pi * len(time) * time**2) + np.random.default_rng(0).normal(0, 0.02, len(time))
    file = io.BytesIO()
    soundfile.write(file, wave, spectrogram.sample_rate, "PCM_16", format="WAV")
    return file.getvalue()
