from pathlib import Path

import pytest

from mobilefit.data.labels import get_imagenet_labels, match_classes

SYNSET_WORDS = Path(__file__).parents[3] / "shared/data/imagenet/synset_words.txt"


def test_match_classes_omits_unknown_class():
    assert match_classes(["1", "10", "new"], ["1", "2", "10"]) == {"1": 0, "10": 2}


def test_match_classes_ignores_case_underscores_and_unicode_form():
    assert match_classes(["SEA_lion", "cafe\u0301"], ["Caf\u00e9", "sea lion"]) == {
        "SEA_lion": 1,
        "cafe\u0301": 0,
    }


def test_match_classes_prefers_exact_name_and_omits_ambiguous():
    assert match_classes(["Bass", "bass", "BASS"], ["bass", "Bass"]) == {"Bass": 1, "bass": 0}
    assert match_classes(["crane", "maillot", "CARDIGAN"], get_imagenet_labels()) == {}


def test_match_classes_accepts_imagenet_ids_and_synonyms():
    expected = {
        "n01440764": 0,
        "Tinca_tinca": 0,
        "tench, Tinca tinca": 0,
        "n03126707": 517,
        "toilet paper": 999,
    }
    assert len(get_imagenet_labels()) == 1000
    assert match_classes([*expected, "roses"], get_imagenet_labels()) == expected


def test_match_classes_ignores_wordnet_ids_for_other_labels():
    assert match_classes(["n01440764"], ["tench", "goldfish"]) == {}


@pytest.mark.skipif(not SYNSET_WORDS.exists(), reason="needs ../shared/data/imagenet")
def test_imagenet_labels_match_ilsvrc_list():
    ids, words = zip(*(line.split(" ", 1) for line in SYNSET_WORDS.read_text().splitlines()), strict=True)
    assert match_classes(ids, get_imagenet_labels()) == {id: index for index, id in enumerate(ids)}
    assert get_imagenet_labels() == tuple(line.split(", ")[0] for line in words)
