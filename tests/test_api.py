"""Consistency of `mobilefit.api` with the command line and docs/commands.md."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from mobilefit import api
from mobilefit.deploy.command_line import format_command_line, get_model_options
from mobilefit.deploy.fit import PruneResult
from mobilefit.deploy.train import TrainResult

_PAGE = (Path(__file__).parents[1] / "docs/commands.md").read_text("utf-8")
_TABLE = _PAGE.partition("| Function |")[2].partition("\n\n")[0]
RESULTS = {
    name: set(re.findall(r"`(\w+)`", fields))
    for names, fields in re.findall(r"^\| (`.*?) \| (.*)", _TABLE, re.M)
    for name in re.findall(r"\w+", names)
}


def collect_field_names(result_type):
    if not dataclasses.is_dataclass(result_type):
        return set().union(*map(collect_field_names, get_args(result_type)))
    hints = get_type_hints(result_type)
    return set(hints).union(*map(collect_field_names, hints.values()))


def test_docs_list_every_public_name():
    assert {*RESULTS, "Model", "MobilefitError", "FitFailed"} == set(api.__all__)


@pytest.mark.parametrize("name", RESULTS)
def test_result_has_documented_fields(name):
    return_type = inspect.signature(getattr(api, name)).return_annotation
    lazy_types = {"PruneResult": PruneResult, "TrainResult | None": TrainResult}
    assert RESULTS[name] <= collect_field_names(lazy_types.get(return_type, return_type))


def test_command_line_includes_model_options():
    model = api.Model(Path("my model.onnx"), mean=[0, 0.5, 1], crop_pct=0.9)
    line = format_command_line(
        "fit", [model], get_model_options(model) | {"target": ["a", "b"], "max_drop": 0, "fast": False}
    )
    assert shlex.split(line)[2:] == [
        "my model.onnx",
        *("--mean", "0,0.5,1", "--crop-pct", "0.9", "--target", "a", "--target", "b", "--max-drop", "0"),
    ]
