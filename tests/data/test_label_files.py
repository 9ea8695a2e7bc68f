from pathlib import Path

import pytest

from mobilefit.data.label_files import read_labels
from mobilefit.data.labels import match_classes
from mobilefit.errors import MobilefitError

NAMES = ("red", "light green", "blue")


def read_text(text):
    Path("labels.txt").write_text(text, newline="")
    return read_labels(Path("labels.txt"))


@pytest.mark.parametrize(
    "line",
    [
        "{} {}",
        "{}: {}",
        "{}:{}",
        "{},{}",
        "{};{}",
        "{}\t{}",
        "{}. {}",
        "{} - {}",
        '{},"{}"',
        "  {}: '{}',",
        "{:03} {}",
        "{1},{0}",
        "{1}\t{0}",
    ],
)
@pytest.mark.parametrize("first_index", [0, 1])
def test_indices_are_removed_and_decide_the_order(line, first_index):
    assert read_text("".join(line.format(i + first_index, NAMES[i]) + "\r\n" for i in (2, 0, 1))) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "index,class_name\n0,red\n1,light green\n2,blue\n,\n",
        'Classes,,\nindex,mid,display_name\n0.0,/m/1,red\n1.0,/m/2,"light green"\n2.0,/m/3,blue',
        "names:\n  0: red\n  1: light green\n  2: blue",
        '["red", "light green", "blue"]',
        '{"1": "light green", "0": "red", "2": "blue"}',
        "{0: 'red',\n 1: 'light green',\n 2: 'blue'}",
        '{"blue": 2, "light green": 1, "red": 0}',
    ],
)
def test_tables_lists_and_mappings_are_read(text):
    assert read_text(text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("1 star", "2 stars", "3 stars"),
        ("5 cent", "10 cent", "1 euro"),
        ("2 way traffic", "stop", "1 way street"),
        ("3d printer", "4x4", "7up"),
        ("2", "0", "1"),
        ("4:3", "16:9", "1:1"),
        ("1.5 liter", "0.5 liter"),
        ("class 1", "class 0"),
        ("label name", "price"),
    ],
)
def test_names_that_contain_numbers_are_unchanged(names):
    assert read_text("\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0: red\n1: green\n1: blue", "line 3: the index 1 of 'blue' is repeated"),
        ("0,red\n5,green\n1,blue", "line 2: the index 5 of 'green' follows a gap"),
        ("0 red\n1 green\nblue", "line 3: 'blue' has no index"),
    ],
)
def test_inconsistent_indices_are_rejected(text, expected):
    with pytest.raises(MobilefitError, match=expected):
        read_text(text)


def test_wordnet_labels_match_by_id_and_by_synonym():
    labels = read_text("n01440764 tench, Tinca tinca\nn01443537 goldfish, Carassius auratus\n")
    expected = {"n01443537": 1, "tench": 0, "Tinca_tinca": 0, "goldfish, Carassius auratus": 1}
    assert match_classes([*expected, "carp"], labels) == expected


def test_index_prefix_on_one_side_still_matches():
    assert match_classes(["green", "red"], ["0 red", "1 green"]) == {"green": 1, "red": 0}
    assert match_classes(["01_red", "02_green"], ["red", "green"]) == {"01_red": 0, "02_green": 1}
    assert match_classes(["1 euro", "2 euro"], ["coin", "euro"]) == {}
    assert match_classes(["euro", "5 euro"], ["1 euro", "2 euro"]) == {}
