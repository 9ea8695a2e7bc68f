import numpy as np
import pytest

from mobilefit.data.paired_tables import ColumnSpec, read_paired_table
from mobilefit.errors import MobilefitError

_RNG = np.random.default_rng(0)
COLUMNS = {
    "sensor_id": [f"unit{index // 10}" for index in range(30)],
    "sensorUUID": _RNG.integers(0, 10**6, 30),
    "sensor_n": np.arange(30) * 3 + 7,
    "sensor_x": _RNG.normal(size=30),
    "sensor_row": _RNG.permutation(30),
    "sensor_uv_index": _RNG.integers(0, 11, 30),
    "sensor_humid": np.sort(_RNG.normal(size=30)),
    "label": ["a"] * 15 + ["b"] * 15,
}


def read_sensor(directory, *patterns):
    rows = [COLUMNS, *zip(*COLUMNS.values(), strict=True)]
    (directory / "pairs.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    specs = [ColumnSpec("sensor", "vector", patterns), ColumnSpec("other", "vector", ("sensor_x",))]
    return read_paired_table(directory / "pairs.csv", specs, None)


def test_pattern_matches_no_identifier_or_row_number(tmp_path, capsys):
    table = read_sensor(tmp_path, "sensor*")
    assert table.columns["sensor"] == ("sensor_x", "sensor_uv_index", "sensor_humid")
    assert table.rows[4].sources[0] == tuple(COLUMNS[name][4] for name in table.columns["sensor"])
    assert "sensor_id, sensorUUID, sensor_n, sensor_row" in " ".join(capsys.readouterr().err.split())


def test_named_identifier_is_used(tmp_path):
    assert read_sensor(tmp_path, "sensorUUID", "sensor_n").columns["sensor"] == ("sensorUUID", "sensor_n")


@pytest.mark.parametrize("pattern", ["sensor_i*", "sensor_r*"])
def test_pattern_with_only_identifiers_is_an_error(tmp_path, pattern):
    with pytest.raises(MobilefitError, match="only if `columns:` names them"):
        read_sensor(tmp_path, pattern)
