from dataclasses import replace

import pytest

from mobilefit.profilers.latency import Latency
from mobilefit.reports.comparison_schema import ComparisonRow, Score
from mobilefit.reports.recommendations import recommend_rows


def create_row(ms, top1=None, source="measured", images="val", **fields):
    latency = ms and Latency(ms, source, (ms, ms * 1.03))
    score = top1 and Score(top1, (top1 - 0.4, top1 + 0.4), 9000, images)
    return replace(ComparisonRow(f"net {ms}", "net", "board", "tflite", "int8", latency=latency, score=score), **fields)


def recommend_row(*rows, budget=None, max_drop=1):
    (recommendation,) = recommend_rows(rows, budget, max_drop)
    return recommendation


ROWS = create_row(2, 70), create_row(4, 79.1), create_row(6, 78), create_row(8, 80)


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({}, (1, "recommended", None)),
        ({"max_drop": 0}, (3, "recommended", None)),
        ({"max_drop": 10}, (0, "recommended", None)),
        ({"budget": 7}, (1, "recommended", "met")),
        ({"budget": 8}, (3, "recommended", "met")),
        ({"budget": 1}, (0, "fastest", "missed")),
    ],
)
def test_recommendation_follows_constraints(constraints, expected):
    recommendation = recommend_row(*ROWS, **constraints)
    assert (recommendation.row, recommendation.kind, recommendation.budget_verdict, recommendation.notes) == (
        *expected,
        (),
    )


def test_recommendation_excludes_failures_baselines_and_other_datasets():
    ineligible_rows = (
        create_row(1, 99, failure="Broken."),
        create_row(1, 99, role="original"),
        create_row(1, 99, images="easier"),
    )
    recommendation = recommend_row(*ROWS, *ineligible_rows)
    assert recommendation.row == 1
    assert recommendation.notes == ("Not ranked, because not evaluated on the same validation set: #7. See `data`.",)


@pytest.mark.parametrize("source", ["table", "simulated", "compiler", "published"])
def test_unmeasured_latency_leaves_budget_unverified(source):
    assert recommend_row(create_row(2, 70, source), budget=5).budget_verdict == "unverified"


def test_simulated_recommendation_deduplicates_cost_model_notes():
    rows = (create_row(ms, top1, "simulated", latency_notes=("Scale basis.",)) for ms, top1 in [(2, 60), (4, 80)])
    caveat, *model_notes = recommend_row(*rows, budget=5).notes
    assert "simulated from ARM" in caveat
    assert model_notes == ["Scale basis."]


def test_recommendation_requires_accuracy_and_latency():
    assert (recommend_row(create_row(3), create_row(2)).kind, recommend_row(create_row(3), create_row(2)).row) == (
        "fastest",
        1,
    )
    assert (recommend_row(create_row(None, 80)).kind, recommend_row(create_row(None, 80)).row) == ("none", None)


@pytest.mark.parametrize(
    ("other", "expected_note"),
    [
        (create_row(4.05, 79.5), "ties within noise, in both latency and accuracy, with #2"),
        (create_row(3, 79.5), "accuracy ties within noise with the faster #2"),
        (create_row(3, 70, model="net 4", precision="float32"), "#1 would run faster in float32"),
        (create_row(9, 70, "table"), "mixed sources (measured, table)"),
    ],
)
def test_recommendation_notes_ties_and_caveats(other, expected_note):
    (actual_note,) = recommend_row(create_row(4, 80), other, budget=5).notes
    assert expected_note in actual_note
