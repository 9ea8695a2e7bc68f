"""Random access to decoded samples, cached on disk so that memory use does not grow with the dataset."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.data.images import load_batch
from mobilefit.data.modalities import InputTransform, Modalities, Records
from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.errors import MobilefitError


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot cache decoded images in {tempfile.tempdir or 'a temporary file'}: {error.strerror}."
        raise MobilefitError(f"{message} Free some space, or set TMPDIR.") from error


class RecordFile:
    """Fixed-size records by integer key, in a temporary file that is deleted with this object."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype, self._lock = dtype, threading.Lock()
        self._offsets: dict[int, int] = {}
        with _translate_write_errors():
            # Unbuffered, or closing it would try again to write what a full disk refused.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed by the finalizer
        weakref.finalize(self, self._file.close)

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def write(self, keys: Iterable[int], records: Records) -> None:
        with _translate_write_errors(), self._lock:
            for key, record in zip(keys, records, strict=True):
                offset, remaining = self._file.seek(0, 2), memoryview(record.tobytes())
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
                self._offsets[key] = offset

    def read(self, keys: Sequence[int]) -> Records:
        rows = np.empty((len(keys), self._dtype.itemsize), np.uint8)
        with self._lock:
            for row, key in zip(rows, keys, strict=True):
                self._file.seek(self._offsets[key])
                self._file.readinto(row.data)
        return rows.view(self._dtype.base).reshape(len(rows), *self._dtype.shape)


class SampleStore:
    @property
    def input_transform(self) -> InputTransform:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, indices: Sequence[int]) -> Records:
        raise NotImplementedError

    def get_batches(self, batch_size: int, indices: Sequence[int] | None = None) -> Batches:
        return Batches(self, range(len(self)) if indices is None else indices, batch_size)


class ImageStore(SampleStore):
    """Decodes each image on first access."""

    def __init__(self, paths: Sequence[Path], preprocess: Preprocess) -> None:
        self.preprocess = preprocess
        self._paths, self._record_file = paths, RecordFile(preprocess.record_dtype)
        self._decode_lock = threading.Lock()

    @classmethod
    def from_pixels(cls, pixels: Pixels, preprocess: Preprocess) -> ImageStore:
        store = cls([Path()] * len(pixels), preprocess)
        store._record_file.write(range(len(pixels)), pixels)
        return store

    def __reduce__(self) -> tuple[type, tuple[Pixels, Preprocess]]:
        """Pickle the decoded pixels, since another machine has neither the image files nor the record file."""
        return _InMemoryImageStore, (self.load(range(len(self))), self.preprocess)

    @property
    def input_transform(self) -> Preprocess:
        return self.preprocess

    def __len__(self) -> int:
        return len(self._paths)

    def load(self, indices: Sequence[int]) -> Pixels:
        with self._decode_lock:
            if missing := [index for index in dict.fromkeys(indices) if index not in self._record_file]:
                self._record_file.write(missing, load_batch([self._paths[index] for index in missing], self.preprocess))
        return self._record_file.read(indices)


class _InMemoryImageStore(ImageStore):
    def __init__(self, pixels: Pixels, preprocess: Preprocess) -> None:
        self._pixels, self.preprocess = pixels, preprocess

    def __len__(self) -> int:
        return len(self._pixels)

    def load(self, indices: Sequence[int]) -> Pixels:
        return self._pixels[list(indices)]


class PairedStore(SampleStore):
    """The multimodal samples at `keys` of a record file."""

    def __init__(self, record_file: RecordFile, keys: Sequence[int], modalities: Modalities) -> None:
        self._record_file, self._keys, self._modalities = record_file, keys, modalities

    @property
    def input_transform(self) -> Modalities:
        return self._modalities

    def __len__(self) -> int:
        return len(self._keys)

    def load(self, indices: Sequence[int]) -> Records:
        return self._record_file.read([self._keys[index] for index in indices])


class Batches:
    """The samples at `indices` of a store, loaded one batch at a time."""

    def __init__(self, store: SampleStore, indices: Sequence[int], batch_size: int) -> None:
        self._store = store
        self._batch_indices = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]

    def __len__(self) -> int:
        return len(self._batch_indices)

    def __iter__(self) -> Iterator[Records]:
        return map(self._store.load, self._batch_indices)
