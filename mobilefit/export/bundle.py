"""A target's output directory: one network's model files, app integration files, and a manifest with their hashes."""

import hashlib
import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.app_integration.app_files import APP_FILES, build_app_files
from mobilefit.export.app_integration.metadata import describe_network, encode_labels_file
from mobilefit.export.files.model_file import ModelFile, is_model_file, load_model_file
from mobilefit.export.files.predictor import Predictor, create_predictor
from mobilefit.importers.metadata import MANIFEST_VERSION, ModelMetadata
from mobilefit.importers.provenance_files import PROVENANCE_FILE, read_provenance, serialize_provenance
from mobilefit.importers.source_model import read_model_file
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.storage import (
    MALFORMED_DATA_ERRORS,
    PARTIAL_PREFIX,
    check_format_version,
    create_file_lock,
    read_with_limit,
    translate_read_errors,
    translate_write_errors,
    write_and_sync,
)

FORMAT_VERSION = MANIFEST_VERSION
MANIFEST_FILE = "model.json"
COMPILED_MODEL_FILE = "model_vela.tflite"
CHECKPOINT_FILE = "checkpoint.safetensors"
_LABELS_FILE = "labels.txt"
_MODEL_FILES = ("model.tflite", "model.onnx")
BUNDLE_FILES = (
    *_MODEL_FILES,
    COMPILED_MODEL_FILE,
    CHECKPOINT_FILE,
    PROVENANCE_FILE,
    _LABELS_FILE,
    MANIFEST_FILE,
    *APP_FILES,
)
_MAX_MANIFEST_BYTES = 50_000_000
_ETHOS_CUSTOM_CODE = b"\x07\0\0\0ethos-u\0"  # As a flatbuffer string: length, text, terminator.


def check_writable(directory: Path) -> None:
    """Raise MobilefitError unless `directory` can be created and written. Does not create it."""
    with translate_write_errors(directory):
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        if not existing.is_dir():
            raise MobilefitError(f"{existing} is a file, not a directory. Choose another {format_option('out')}.")
        # Not tempfile, which on Windows keeps retrying other names in a directory without write permission.
        (probe := existing / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}").touch()
        probe.unlink()


def check_output_directory(
    directory: Path, *, fingerprint: str | None = None, request_hash: str | None = None, force: bool
) -> None:
    """Raise MobilefitError if `directory` is not writable, or has files that must not be replaced.

    Without `force`, files must be unmodified, and their manifest must have the same fingerprint or request hash.
    """
    check_writable(directory)
    existing = [name for name in BUNDLE_FILES if (directory / name).exists()]
    for name in existing:
        if not (directory / name).is_file():
            raise MobilefitError(
                f"{directory / name} is not a file. Move it, or choose another {format_option('out')}."
            )
    if force or not existing:
        return
    hint = f"Choose another {format_option('out')}, or pass {format_option('force', True)}, "
    hint += f"which may replace or delete {', '.join(existing)}."
    if MANIFEST_FILE not in existing:
        raise MobilefitError(f"{directory / existing[0]} already exists, without a mobilefit manifest. {hint}")
    manifest = _read_manifest(directory / MANIFEST_FILE, hint)
    if manifest["network"] != fingerprint and not (request_hash and manifest.get("request") == request_hash):
        raise MobilefitError(f"{directory} holds a different network ({manifest['name']}). {hint}")
    hashes = {
        *manifest["hashes"],
        *manifest["app_hashes"],
        _hash_bytes(encode_labels_file(manifest["metadata"].labels)),
    }
    for name in existing:
        if name != MANIFEST_FILE and _hash_bytes(_read_file(directory / name)) not in hashes:
            raise MobilefitError(f"{directory / name} is not the file that was written with {MANIFEST_FILE}. {hint}")


def check_validated_files(
    directory: Path, fingerprint: str, entries: Mapping[str, Mapping[str, Any]], request_hash: str | None
) -> None:
    """Raise MobilefitError if writing a network would replace or delete another request's validated file.

    `entries` has the manifest fields of the files to write, as far as they are known. If a file has no recorded
    request, as after an export by an earlier release, the replacement must be validated and have the same content.
    """
    if not (manifest := _find_manifest(directory)):
        return
    for name, stored in manifest["files"].items():
        is_replaced = name in entries or manifest["network"] != fingerprint
        if not (is_replaced and _is_validated(stored) and (directory / name).is_file()):
            continue
        entry = entries.get(name, {})
        may_be_identical = _is_validated(entry) and all(
            entry[key] == stored.get(key) for key in ("precision", "sha256") if key in entry
        )
        if not (stored["request"] == request_hash if stored["request"] else may_be_identical):
            raise MobilefitError(
                f"{directory / name} is a validated {stored.get('precision', 'float32')} file from another command or "
                f"other options. Choose another {format_option('out')}, or pass {format_option('force', True)}."
            )


def read_request_hash(directory: Path) -> str | None:
    """The hash of the request that wrote the network in `directory`, if it is recorded."""
    manifest = _find_manifest(directory)
    return manifest.get("request") if manifest else None


def check_checkpoint_preserved(checkpoint: Path, directory: Path, fingerprint: str) -> None:
    """Raise MobilefitError if writing the network with `fingerprint` to `directory` would delete `checkpoint`."""
    is_in_bundle = checkpoint.resolve() == (directory / CHECKPOINT_FILE).resolve()
    if is_in_bundle and CHECKPOINT_FILE not in _read_valid_entries(directory, fingerprint):
        raise MobilefitError(
            f"This export is not the network in {directory}, and would delete {checkpoint}. "
            f"Choose another {format_option('out')}."
        )


def write_bundle(
    directory: Path,
    network: Network,
    files: Mapping[str, tuple[bytes, Mapping[str, Any]]],
    *,
    request_hash: str | None = None,
    force: bool,
    before_replace: Callable[[], None] | None = None,
) -> None:
    """Add `network`'s `files` (name: content and manifest fields) to `directory`, and delete any other network's.

    Regenerates every model's sample and snippets. `before_replace` is called once all files are staged.
    Raises MobilefitError if `force` is needed to replace a file.
    """
    with create_file_lock(directory):
        check_output_directory(directory, fingerprint=network.fingerprint, request_hash=request_hash, force=force)
        counts = {"macs": network.graph.macs, "params": network.graph.params}
        new_entries = {
            name: {"sha256": _hash_bytes(content), "request": request_hash, **counts, **fields}
            for name, (content, fields) in files.items()
        }
        if not force:
            check_validated_files(directory, network.fingerprint, new_entries, request_hash)
        retained = _read_valid_entries(directory, network.fingerprint)
        if retained.get(COMPILED_MODEL_FILE, {}).get("compiled_from") in files:
            del retained[COMPILED_MODEL_FILE]
        entries, app_files = retained | new_entries, dict[str, bytes]()
        for name in _MODEL_FILES:
            if name in entries:
                integration = build_app_files(
                    files[name][0] if name in files else _read_file(directory / name), network
                )
                entries[name] |= integration.manifest_fields
                app_files |= integration.files
        app_files |= _build_provenance_file(directory, network, entries, retained.keys() - files.keys())
        metadata = describe_network(network)
        manifest = {
            "format_version": network.task_spec.manifest_version,
            "name": network.name,
            "network": network.fingerprint,
            "request": entries.get(CHECKPOINT_FILE, {}).get("request", request_hash),
            "trained": network.trained,
            "preprocess": metadata["preprocess"],
            "channel_order": metadata["channel_order"],
            **network.task_spec.sections,
            "files": entries,
            "app_files": {name: {"sha256": _hash_bytes(content)} for name, content in app_files.items()},
            "labels": metadata["labels"],
        }
        contents = {
            MANIFEST_FILE: (json.dumps(manifest, indent=2) + "\n").encode(),
            **({_LABELS_FILE: encode_labels_file(network.labels)} if network.labels else {}),
            **{name: content for name, (content, _) in files.items()},
            **app_files,
        }
        # Everything is staged first and the manifest is moved first, so no file ever exists that it does not describe.
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            for stale_directory in directory.glob(f"{PARTIAL_PREFIX}*/"):
                shutil.rmtree(stale_directory)
            with tempfile.TemporaryDirectory(dir=directory, prefix=PARTIAL_PREFIX) as staging_directory:
                for name, content in contents.items():
                    write_and_sync(Path(staging_directory, name), content)
                if before_replace:
                    before_replace()
                for name in BUNDLE_FILES:
                    if name in files or name not in (*retained, MANIFEST_FILE):
                        (directory / name).unlink(missing_ok=True)
                for name in contents:
                    Path(staging_directory, name).replace(directory / name)


def _build_provenance_file(
    directory: Path, network: Network, entries: Mapping[str, Mapping[str, Any]], retained_names: set[str]
) -> dict[str, bytes]:
    """One record covers all `entries`, including the files `retained_names`, which other data may have calibrated."""
    retained = (read_provenance(directory / name) for name in retained_names)
    provenance = network.provenance.merge(*(item for item in retained if not item.is_empty))
    if provenance.is_empty:
        return {}
    return {PROVENANCE_FILE: serialize_provenance(provenance, (entry["sha256"] for entry in entries.values()))}


def open_predictor(path: Path, options: Model | None = None) -> Predictor:
    """Open any classifier, or a detector or fused network written by mobilefit. `options` override its metadata."""
    return create_predictor(open_model_file(path, options or Model(path)), options or Model(path))


def open_model_file(path: Path, options: Model) -> ModelFile:
    """Open the model at `path` at `options.resolution`. A manifest beside it overrides its embedded metadata."""
    if not is_model_file(path) or not path.is_file():
        raise MobilefitError(f"{path} is not a .tflite or .onnx file. Give one, such as `export` or `fit` writes.")
    content = read_model_file(path)
    if _ETHOS_CUSTOM_CODE in content:
        raise MobilefitError(f"{path} is compiled for an Ethos-U NPU. Give the .tflite file that it was compiled from.")
    return load_model_file(path, content, _read_manifest_metadata(path, content), options.resolution)


def _read_manifest_metadata(path: Path, content: bytes) -> ModelMetadata:
    """A manifest written by mobilefit applies only to the models that it lists. A user's has no "network" key."""
    manifest_path = path.with_name(MANIFEST_FILE)
    if not manifest_path.is_file():
        return ModelMetadata()
    hint = f"Keep {path.name} beside the {MANIFEST_FILE} that was written with it, or move it to its own directory."
    with _open_manifest(manifest_path, hint) as fields:
        if "network" not in fields:
            return ModelMetadata.from_json(fields)
    manifest = _read_manifest(manifest_path, hint)
    is_listed = _hash_bytes(content) in manifest["hashes"]
    if not is_listed and path.name in _MODEL_FILES:
        raise MobilefitError(f"{path} is not a file that the {MANIFEST_FILE} beside it lists. {hint}")
    return manifest["metadata"] if is_listed else ModelMetadata()


def _read_manifest(path: Path, hint: str) -> dict[str, Any]:
    if not path.is_file():
        raise MobilefitError(f"{path} is missing. {hint}")
    with _open_manifest(path, hint) as manifest:
        check_format_version(path, manifest["format_version"], FORMAT_VERSION)
        return manifest | {
            # Earlier releases record one request for all files.
            "files": {name: {"request": manifest.get("request")} | entry for name, entry in manifest["files"].items()},
            "metadata": ModelMetadata.from_json(manifest),
            "hashes": {entry["sha256"] for entry in manifest["files"].values()},
            "app_hashes": {entry["sha256"] for entry in manifest.get("app_files", {}).values()},
            **{key: manifest[key] for key in ("name", "network")},  # Fail here if either is missing.
        }


def _find_manifest(directory: Path) -> dict[str, Any] | None:
    try:
        return _read_manifest(directory / MANIFEST_FILE, "")
    except MobilefitError:
        return None


@contextmanager
def _open_manifest(path: Path, hint: str) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads(read_with_limit(path, _MAX_MANIFEST_BYTES, "a manifest"))
    except MALFORMED_DATA_ERRORS as error:
        raise MobilefitError(f"{path} is damaged or not written by mobilefit. {hint}") from error


def _read_valid_entries(directory: Path, fingerprint: str) -> dict[str, Any]:
    """The manifest entries of the unmodified files in `directory`, if it holds the network with `fingerprint`."""
    if not (manifest := _find_manifest(directory)):
        return {}
    return {
        name: entry
        for name, entry in manifest["files"].items()
        if manifest["network"] == fingerprint
        and name in BUNDLE_FILES
        and (directory / name).is_file()
        and _hash_bytes(_read_file(directory / name)) == entry["sha256"]
    }


def _is_validated(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("accuracy"), dict)


def _read_file(path: Path) -> bytes:
    with translate_read_errors(path):
        return path.read_bytes()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
