import csv
import json
import re
from dataclasses import asdict, replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from mobilefit.errors import MobilefitError
from mobilefit.profilers.latency_sources import get_untimed_note
from mobilefit.reports import axes, formatting, plots
from mobilefit.reports.contents import ReportContents
from mobilefit.reports.html import render_html
from mobilefit.reports.privacy import ReportOptions
from mobilefit.reports.writer import build_fit_table, check_report_directory, write_report
from tests.reports import synthetic_results

INJECTION_NAME = '=javascript:"><script src=//x>{{ 7 * 7 }}</script>|[a](b)*c*'


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag not in ("style", "script"):
            self.text += f" {data}"

    def get_attribute_values(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.elements if name == tag and attribute in attributes]


class ReportPage(ParsedHtml):
    def __init__(self, *targets, name="net"):
        super().__init__(render_html(ReportContents.from_result(synthetic_results.create_result(*targets, name=name))))
        self.summary_text = self.text.partition("Accuracy, latency and MACs")[0]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_write_report_stores_full_result_as_json(tmp_path):
    result = synthetic_results.create_result(synthetic_results.create_target("猫"), name="not unicode \udcff")
    page = write_report(result, tmp_path / "out", ReportOptions(images=True))
    assert {path.name for path in page.parent.iterdir()} == {"report.html", "report.json", "report.csv", "report.md"}
    assert "猫/model.tflite" in page.read_text("utf-8")
    expected = json.loads(json.dumps(asdict(result))) | {"includes": {"images": True, "paths": False}}
    assert json.loads(page.with_suffix(".json").read_text()) == expected


def test_csv_markdown_and_terminal_show_same_metrics(tmp_path):
    result = synthetic_results.create_result(synthetic_results.create_target())
    write_report(result, tmp_path)
    _, unpruned, fitted = read_csv(tmp_path / "report.csv")
    expected = {"resolution": 192, "macs": 171_000_000, "params": 1_510_000, "size_bytes": 940_000, "top1": 87.92}
    expected |= {"peak_activation_bytes": 602_112, "latency_ms": 5.5, "latency_high_ms": 5.72, "predicted_ms": 5.61}
    expected |= {"top1_low": 85.14, "original_top1": 89.03, "image_count": 629}
    assert {key: float(fitted[key]) for key in expected} == pytest.approx(expected)
    assert (fitted["latency_source"], unpruned["top1"], unpruned["resolution"]) == ("measured", "", "224")
    markdown = " ".join((tmp_path / "report.md").read_text("utf-8").split())
    assert (
        "171 M | 1.51 M | 940 kB | 602 kB | 5.50 ms measured (5.50 to 5.72) | 87.9% (85.1 to 90.2) of 629" in markdown
    )
    assert "| board | 121 | 92.6% | 84.3% |" in markdown
    assert build_fit_table(result)[1] == [
        ("board", "board/model.tflite", "5.50 ms measured", "6.00 ms met", "1.64x", "87.9% (89.0%)", "pass", "940 kB")
    ]


@pytest.mark.parametrize("name", ["report.html", "report.json", "report.csv", "report.md"])
@pytest.mark.parametrize("has_existing_report", [False, True])
def test_check_report_directory_rejects_foreign_file_unless_forced(tmp_path, name, has_existing_report):
    if has_existing_report:
        write_report(synthetic_results.create_result(synthetic_results.create_target()), tmp_path)
        check_report_directory(tmp_path, force=False)
    (tmp_path / name).write_text("user content")
    with pytest.raises(MobilefitError, match=f"{name} is not a report written by mobilefit"):
        check_report_directory(tmp_path, force=False)
    check_report_directory(tmp_path, force=True)


def test_write_report_raises_for_unwritable_directory(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(MobilefitError, match="Cannot write"):
        write_report(synthetic_results.create_result(synthetic_results.create_target()), tmp_path / "out")


def test_summary_shows_verdicts_and_metrics():
    assert (
        "board Budget met Drop within 5 points board/model.tflite net, 192 px, int8 tflite "
        "Latency measured 5.50 ms Range 5.50\N{EN DASH}5.72 ms "
        "Budget 6.00 ms Unpruned 9.00 ms Speedup 1.64\N{MULTIPLICATION SIGN} "
        "Top-1 measured 87.9% 95% interval 85.1\N{EN DASH}90.2 Original 89.0% Drop 1.1 points , limit 5 "
        "On 629 samples Size 940 kB Original 8.87 MB Unpruned 2.71 MB Activations 602 kB measured by running"
    ) in ReportPage(synthetic_results.create_target()).summary_text


@pytest.mark.parametrize(
    "row",
    [
        "int8 tflite measured 5.50 ms 5.50\N{EN DASH}5.72 87.9% 85.1\N{EN DASH}90.2 171 M 1.51 M 940 kB 602 kB",
        "56 1.62 33.3 M",  # the stage, as the sum of its blocks
        "56 1.25 30.0 M board.old removed board.new 16",
        "Resolution 224 → 192 Block board kept → removed",
        "192 px · netadapt · Pareto-optimal 171 M 5.61 97.7",
        "1 board 96 → 72 7.30 240 M 2 board 96 → 48 5.60 171 M 0.042",
        "board 96 → 48 head 1280",
        "board 41.3%",
        "#3 fitted table 5.61 ms 5.50 ms +2.0%",
        "board 92.6% 84.3% 121 Predictions differ on 36 of 629 samples Only the original is correct on 19",
        "Original · 83% board Fitted · 57% other",
        "mobilefit fit net Samples 2,114 training, 629 validation, 0 skipped Split net Elapsed time 312 s Seed 7",
    ],
)
def test_sections_show_result_values(row):
    assert row in ReportPage(synthetic_results.create_target()).text


def test_bar_widths_are_proportional():
    bars = [
        attributes["width"]
        for tag, attributes in ReportPage(synthetic_results.create_target()).elements
        if attributes.get("class") in ("baseline", "current") and tag == "rect"
    ]
    assert bars[:4] == ["100.0%", "64.8%", "100.0%", "83.25%"]  # the stage's latency and MACs, unpruned and fitted


def test_selection_accuracy_appears_only_in_search_section():
    before, _, rest = ReportPage(synthetic_results.create_target()).text.partition("Architecture search")
    search, _, after = rest.partition("NetAdapt pruning")
    assert "97.7" in search
    assert "97.7" not in before + after
    assert "it is not a validation accuracy" in search
    assert "top-1" not in search.lower()


def test_blocks_of_different_parent_are_not_paired():
    target = synthetic_results.create_target()
    page = ReportPage(replace(target, models=(*target.models[:2], replace(target.models[2], name="small"))))
    assert "small, 192 px" in page.summary_text
    assert "board.old removed" not in page.text
    assert "a different architecture" in page.text


@pytest.mark.parametrize(
    ("source", "description"),
    [
        ("published", "estimated from published benchmarks"),
        ("simulated", "simulated from ARM instruction counts"),
        ("compiler", "estimated by the Vela compiler"),
    ],
)
def test_summary_warns_when_latency_is_not_device_timed(source, description):
    summary_text = ReportPage(synthetic_results.create_target(source=source, budget_verdict="unverified")).summary_text
    assert "Budget unverified" in summary_text
    assert f"Latency {source}" in summary_text
    assert description in get_untimed_note(source)
    assert get_untimed_note(source) in summary_text
    assert not re.search(r"\bmet\b", summary_text)


@pytest.mark.parametrize(
    ("latencies_ms", "source", "expected_warnings"),
    [
        ((20.0, 9.0, 5.5), "measured", []),
        ((5.0, 9.0, 5.5), "measured", ["Float is faster than int8", "Use float"]),
        ((8.9, 9.0, 5.5), "measured", ["Float and int8 tie within noise"]),
        ((20.0, 5.6, 5.5), "measured", ["unpruned latencies tie within noise"]),
        ((20.0, 5.6, 5.5), "table", ["tie within the error"]),
        ((20.0, 9.0, 5.9), "measured", ["another run could differ"]),
    ],
)
def test_summary_warns_only_for_ties_and_faster_float(latencies_ms, source, expected_warnings):
    warning_pattern = (
        "Float is faster than int8|Use float|Float and int8 tie within noise|unpruned latencies tie within noise|"
        "tie within the error|another run could differ"
    )
    assert (
        re.findall(
            warning_pattern,
            ReportPage(synthetic_results.create_target(latencies_ms=latencies_ms, source=source)).summary_text,
        )
        == expected_warnings
    )


def test_failed_target_shows_reason_without_link():
    page = ReportPage(
        synthetic_results.create_target(file=None, failure="Too slow at any width.", budget_verdict="missed")
    )
    assert "Failed Budget missed" in page.summary_text
    assert "No file was written net, 192 px, int8 tflite Too slow at any width." in page.summary_text
    assert all(link.startswith("#") for link in page.get_attribute_values("a", "href"))


def test_missing_values_are_not_shown_as_zero():
    target = synthetic_results.create_target(
        latencies_ms=(None,) * 3, budget_ms=None, budget_verdict=None, steps=(), quantization=None
    )
    target = replace(target, search=None, by_class=None)
    models = tuple(
        replace(
            model,
            top1=None,
            top1_interval=None,
            blocks=tuple(replace(block, latency_ms=None) for block in model.blocks),
        )
        for model in target.models
    )
    accuracy = replace(target.accuracy, top1=None, top1_interval=None, float_top1=None, verdict="inconclusive")
    page = ReportPage(replace(target, models=models, accuracy=accuracy))
    assert "Latency Unknown No budget set Agreement measured 94.3%" in page.summary_text
    assert "too few validation samples" in page.summary_text
    assert "NetAdapt pruned no channels" in page.text
    assert not re.search(r"None|\d ms|Quantization error", page.text)


def test_html_escapes_names():
    page, plain = (
        ReportPage(synthetic_results.create_target(INJECTION_NAME), name=INJECTION_NAME),
        ReportPage(synthetic_results.create_target("plain"), name="plain"),
    )
    assert page.text == plain.text.replace("plain", INJECTION_NAME)
    assert {(tag, *names) for tag, names in page.elements} == {(tag, *names) for tag, names in plain.elements}
    assert [link[:18] for link in page.get_attribute_values("a", "href") if link[0] != "#"] == ["./%3Djavascript%3A"]


@pytest.mark.parametrize("name", [INJECTION_NAME, "+1", "-1", "@SUM(A1)", "\t=1", "\r\n=1,2"])
def test_csv_escapes_formulas(tmp_path, name):
    write_report(synthetic_results.create_result(synthetic_results.create_target(name), name=name), tmp_path)
    *_, fitted = rows = read_csv(tmp_path / "report.csv")
    assert len(rows) == 3
    assert (fitted["model"], fitted["target"], fitted["file"]) == (f"'{name}", f"'{name}", f"'{name}/model.tflite")


def test_markdown_escapes_names(tmp_path):
    def render_report(name):
        write_report(synthetic_results.create_result(synthetic_results.create_target(name), name=name), tmp_path)
        return ParsedHtml(MarkdownIt().enable("table").render((tmp_path / "report.md").read_text("utf-8")))

    name = f"{INJECTION_NAME} _d_ ``` e_f"
    page, plain = render_report(name), render_report("plain")
    assert page.text == plain.text.replace("plain", name)
    assert page.elements == plain.elements


def test_pareto_front_excludes_dominated_points():
    points = [plots.Point(x, y, "int8", "") for x, y in [(3, 80), (1, 70), (2, 70), (3, 90), (4, 85), (5, 91)]]
    assert [(point.x, point.y) for point in plots.find_pareto_front(points)] == [(1, 70), (3, 90), (5, 91)]


def test_cost_axis_is_logarithmic_for_wide_range():
    assert axes.create_cost_axis([4, 9]).ticks == (0, 2, 4, 6, 8, 10)
    wide_axis = axes.create_cost_axis([1.2, 90])
    assert (wide_axis.ticks, wide_axis.to_percent(10)) == ((1, 3, 10, 30, 100), 50)


@pytest.mark.parametrize(
    ("values", "ticks"),
    [([85.1, 91.2], [84, 86, 88, 90, 92]), ([0, 100], [0, 20, 40, 60, 80, 100]), ([3], [3, 3.001])],
)
def test_axis_covers_values_with_round_ticks(values, ticks):
    assert axes.create_axis(values).ticks == pytest.approx(ticks)


def test_format_ms_keeps_three_significant_digits():
    assert [formatting.format_ms(ms) for ms in (0, 0.0123, 1.234, 12.34, 1234.6)] == [
        "0",
        "0.012",
        "1.23",
        "12.3",
        "1,235",
    ]
    assert formatting.format_tenths(-0.01) == "0.0"
