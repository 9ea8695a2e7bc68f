import json
from pathlib import Path

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import LOWERING_VERSION, Lowering
from mobilefit.profilers.tables.cost_model import HeldOutError, KernelCosts
from mobilefit.profilers.tables.kernels import count_kernels, expand_kernel_counts
from mobilefit.profilers.tables.table import MAX_FILE_BYTES, CostFit, Entry, Table, load_table, save_table
from mobilefit.profilers.timing import Conditions

ENTRY = Entry("network", (2.5, 2.0), 10, 1.9, 2.7, {"add k1 s1 7x7x8>7x7x8": 2}, (1.25, 1.0))
TABLE = Table(
    Conditions("Pixel", "msm8996", "litert", "2.1", "cpu", 1, (2, 3), "adb program"),
    ("sailfish",),
    Lowering("tflite", "int8"),
    fit=CostFit({"add": {"written": 0.25}}, HeldOutError(20, 1, 2, 3, 100, 100), 2),
).add_entries([ENTRY])


@pytest.fixture
def path(tmp_path):
    save_table(TABLE, tmp_path / "table.json")
    return tmp_path / "table.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_table_round_trips_in_any_editor_encoding(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load_table(path) == TABLE


def test_version_1_table_keeps_its_entries_and_latencies_when_saved(tmp_path):
    (released_path,) = (Path(__file__).parents[2] / "released/tables/pixel1").glob("*.json")
    fields, table = json.loads(released_path.read_text()), load_table(released_path)
    assert table.is_fitted and table.fit.rates == fields["fit"]["rates"]
    for entry, stored_entry in zip(table.entries.values(), fields["entries"], strict=True):
        assert entry.latency_ms == pytest.approx(stored_entry["latency_ms"])
        assert (list(entry.rounds_ms), entry.kernels) == (stored_entry["rounds_ms"], stored_entry["kernels"])
    save_table(table, tmp_path / "table.json")
    assert load_table(tmp_path / "table.json") == table


def test_entry_latency_uses_the_rounds_of_lowest_slowdown():
    assert Entry("network", (2.6, 2.2, 2.1, 2.4), 9, None, None, ENTRY.kernels, (2, 1.1, 1.05, 2)).latency_ms == 2


def test_add_entries_merges_the_rounds_of_one_model():
    other = Entry("network", (1.8, 3.0), 8, 1.7, 2.2, ENTRY.kernels)
    table = TABLE.add_entries([other, other, ENTRY])
    expected = Entry("network", (2.5, 2.0, 1.8, 3.0), 18, 1.7, 2.2, ENTRY.kernels, (1.25, 1, 1, 1))
    assert list(table.entries.values()) == [expected]
    assert expected.latency_ms == 2.0
    assert TABLE.is_fitted and not table.is_fitted


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 99', "Upgrade"),
        ('"entries": [', '"entries": [\n<<<<<<< HEAD', "line"),
        ('"models"', '"modls"', "'models' is missing"),
        ("[2.5, 2.0]", "[2.5, 0]", "0 is not a positive"),
        ("[2.5, 2.0]", "[NaN]", "nan is not a positive"),
        ("[2.5, 2.0]", "[]", "no valid role, rounds_ms or kernels"),
        ("[1.25, 1.0]", "[1.25]", "1 slowdowns for 2 rounds_ms"),
        ("[1.25, 1.0]", "[1.25, 0]", "0 is not a positive"),
        ("7x7x8>", "7x7>", "invalid kernel"),
        ('8": 2', '8": 1000000000', "invalid kernel"),
        ('"written": 0.25', '"written": -1', "not a positive"),
        ('"written"', '"writen"', "writen"),
        ('"format": "tflite"', '"format": "../x"', "format or precision"),
    ],
)
def test_load_table_reports_the_cause_of_corruption(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(MobilefitError, match=message):
        load_table(path)


@pytest.mark.parametrize("content", [b"", b"[]", b"\x89PNG\xff", b"[" * 100_000], ids=len)
def test_load_table_rejects_other_file_types(path, content):
    path.write_bytes(content)
    with pytest.raises(MobilefitError, match="not a valid latency table"):
        load_table(path)


def test_load_table_rejects_an_oversized_file(path):
    path.write_bytes(bytes(MAX_FILE_BYTES + 1))
    with pytest.raises(MobilefitError, match="too large"):
        load_table(path)


def test_first_release_terms_and_kernel_texts_keep_their_meaning():
    kernels = {"conv k3 s2 8x8x3>4x4x16 capped": 1, "pointwise k1 s1 4x4x16>4x4x24": 2}
    rates = {"conv k3 s2": {"pixels*taps*inputs*outputs:8": 1e-3, "weights": 1e-2}, "pointwise": {"weights>8": 1e-2}}
    assert count_kernels(expand_kernel_counts(kernels)) == kernels
    assert KernelCosts(rates).predict_kernel_ms(expand_kernel_counts(kernels)).tolist() == pytest.approx(
        [6.912 + 4.32, 3.76, 3.76]
    )
    assert LOWERING_VERSION == 1


def test_entry_key_is_stable():
    assert ENTRY.key == "754de89ffc75393d"
