from pathlib import Path

from mobilefit.data.paired_tables import ColumnSpec, read_paired_table


def test_column_pattern_supports_character_range():
    Path("pairs.csv").write_text("Band_0,Band_1,Band_2,Band_3,label\n0,1,2,3,a\n")
    table = read_paired_table(Path("pairs.csv"), [ColumnSpec("low", "vector", ("band_[0-2]",))], None)
    assert table.rows[0].sources == ((0, 1, 2),)
