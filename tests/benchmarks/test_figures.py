"""benchmarks/figures.py on stub scripts, and the caching of `fit` measurements."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (
    "Method.\n\n" + "".join(f"<!-- {name} -->\n\nold\n\n<!-- /{name} -->\n\n" for name in ("a", "ab", "b")) + "End.\n"
)


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("figures")


def test_replace_block_changes_one_block_reversibly(figures):
    content = r"| \1 | \g<0> |"
    updated = figures.replace_block(PAGE, "a", content)
    assert updated == PAGE.replace("old", content, 1)
    assert figures.replace_block(updated, "a", "old") == PAGE


@pytest.mark.parametrize("page", ["", "<!-- a -->\n", "<!-- /a -->\n<!-- a -->\n", PAGE * 2])
def test_replace_block_rejects_missing_or_duplicate_markers(figures, page):
    with pytest.raises(ValueError, match="<!-- a -->"):
        figures.replace_block(page, "a", "new")


def test_main_updates_block_after_failed_check_but_not_after_crash(figures, tmp_path):
    Path("a.py").write_text("print('half of a table'); raise KeyError")
    Path("b.py").write_text(
        "import sys; open(sys.argv[1], 'w').write('a plot')\n"
        "print('![](images/plot.svg)', sys.argv[2], '| **no** |'); sys.exit(1)"
    )
    (page := tmp_path / "figures.md").write_text(PAGE)
    suite = figures.Suite(Path.cwd(), {"a": "", "ab": "--data FLOWERS", "b": "WORK/plot.svg"})
    with pytest.raises(SystemExit, match=r"unchanged: a\.$"):
        figures.main(suite, ["a", "b --more", "--work", ".", "--page", str(page)])
    before, block, after = re.split(r"<!-- /?b -->", page.read_text())
    assert [before, after] == re.split(r"<!-- /?b -->", PAGE)[::2]
    assert block.startswith("\n\n![](images/plot.svg) --more | **no** |\n\n`b.py WORK/plot.svg --more`, on ")
    assert "onnxruntime" in block
    assert (tmp_path / "images/plot.svg").read_text() == "a plot"


def test_remove_thresholds_keeps_values_and_other_tables(figures, capsys):
    scoring = import_module("scoring")
    scoring.print_table("abcdef", ["123456"])
    scoring.print_checks([scoring.Check("v2", "speedup", 1.5, "at least", 2, "a note")])
    lines = figures.remove_thresholds(capsys.readouterr().out).strip().splitlines()
    assert lines[2] == "| 1 | 2 | 3 | 4 | 5 | 6 |"
    assert lines[-3:] == ["| Model | Metric | Value | Note |", "| --- " * 4 + "|", "| v2 | speedup | 1.5 | a note |"]


def test_sections_match_readme_and_page(figures):
    readme_scripts = re.findall(r"^\| `(\w+)\.py` \|", (ROOT / "benchmarks/README.md").read_text("utf-8"), re.M)
    page_sections = re.findall(r"^<!-- (\w+) -->$", (ROOT / "docs/figures.md").read_text("utf-8"), re.M)
    assert sorted(readme_scripts) == sorted(page_sections) == sorted(figures.SECTIONS)


def test_section_scripts_are_importable(figures):
    for section in figures.SECTIONS:
        assert callable(import_module(section).main)


@pytest.mark.skipif(sys.platform == "win32", reason="the benchmarks need the resource module")
def test_measure_fit_once_caches_rejected_fit_but_not_crash(figures, tmp_path):
    processes, output_directory = import_module("processes"), tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "report.json").write_text('{"targets": ["of an earlier run"]}')
    crashing_command = [sys.executable, "-c", "raise KeyError"]
    with pytest.raises(processes.CommandError, match="KeyError"):
        processes.measure_fit_once(crashing_command, output_directory)
    script = """import sys; open(sys.argv[1], "w").write('{"targets": [{"file": null}]}'); sys.exit("accuracy drop")"""
    measurement, target = processes.measure_fit_once(
        [sys.executable, "-c", script, output_directory / "report.json"], output_directory
    )
    assert (measurement.output, target) == ("accuracy drop\n", {"file": None})
    assert processes.measure_fit_once(crashing_command, output_directory) == (measurement, target)
