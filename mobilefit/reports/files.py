"""The four files of a report, and the checks before they are overwritten."""

import json
from pathlib import Path

from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.bundle import check_writable
from mobilefit.storage import MALFORMED_DATA_ERRORS, translate_read_errors, translate_write_errors

REPORT_HTML_FILE = "report.html"
_DATA_SUFFIXES = (".json", ".csv", ".md")
_HEADER_BYTES = 2000
# Each file that mobilefit writes has its signature within the first _HEADER_BYTES.
_SIGNATURES = {
    ".html": b" mobilefit report</title>",
    ".md": b"# mobilefit report",
    ".csv": b"model,origin,role,target,format,",
}


def list_report_files(html_path: Path) -> list[Path]:
    """In the order of writing. JSON is first: the overwrite check reads it, and the others are rendered from it."""
    return [*map(html_path.with_suffix, _DATA_SUFFIXES), html_path]


def list_foreign_files(html_path: Path) -> list[Path]:
    """Those of the report's files that exist, and that mobilefit did not write."""
    return [path for path in list_report_files(html_path) if path.exists() and not _has_signature(path)]


def delete_report_files(html_path: Path) -> None:
    """Delete those of the report's files that mobilefit wrote."""
    for path in reversed(list_report_files(html_path)):
        if _has_signature(path):
            with translate_write_errors(path):
                path.unlink()


def check_report_directory(output_directory: Path, force: bool) -> None:
    """Raise MobilefitError if `write_report` would overwrite other files in `output_directory`, unless `force`."""
    check_report_files(output_directory / REPORT_HTML_FILE, force, replaceable_key="targets")


def check_report_files(html_path: Path, force: bool, *, replaceable_key: str) -> None:
    """Raise MobilefitError if `html_path` or its data files are unwritable or, unless `force`, are not replaceable.

    A replaceable report has the given top-level JSON key: "targets" for a run, "rows" for a comparison.
    """
    check_writable(html_path.parent)
    existing_paths = [path for path in list_report_files(html_path) if path.exists()]
    for path in existing_paths:
        if not path.is_file():
            raise MobilefitError(f"{path} is not a file. Move it, or choose another {format_option('out')}.")
    if force or not existing_paths:
        return
    hint = f"Choose another {format_option('out')}, or pass {format_option('force', True)}."
    keys = _read_json_keys(html_path.with_suffix(".json"))
    if {"format_version", "targets"} <= keys and replaceable_key not in keys:
        raise MobilefitError(f"{html_path} is the report of a run. {hint}")
    if {"format_version", "rows"} <= keys and replaceable_key not in keys:
        raise MobilefitError(f"{html_path} is a comparison, which a run cannot join. {hint}")
    for path in existing_paths:
        if not (_has_signature(path) and {"format_version", replaceable_key} <= keys):
            raise MobilefitError(f"{path} is not a report written by mobilefit. {hint}")


def _has_signature(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".json":
        keys = _read_json_keys(path)
        return "format_version" in keys and bool({"targets", "rows"} & keys)
    with translate_read_errors(path), path.open("rb") as file:
        return _SIGNATURES[path.suffix.lower()] in file.read(_HEADER_BYTES)


def _read_json_keys(path: Path) -> set[str]:
    try:
        return set(json.loads(path.read_bytes()).keys())
    except (OSError, *MALFORMED_DATA_ERRORS):
        return set()
