from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from mobilefit.cli import options as o
from mobilefit.cli.model_spec import parse_model_spec
from mobilefit.cli.output import print_json, print_text
from mobilefit.networks.model import Model


@o.expand_model_options()
def train(
    model: o.ModelName = o.DEFAULT_MODEL,
    *,
    data: o.Data,
    out: Annotated[Path, Option(metavar="CHECKPOINT", help="The .safetensors file to write.")],
    teacher: Annotated[str | None, Option(metavar="MODEL", help="Distill from it. Labels are then optional.")] = None,
    epochs: o.Epochs = None,
    learning_rate: Annotated[float | None, Option(help="AdamW's peak learning rate.")] = None,
    mirror: Annotated[
        bool | None,
        Option("--mirror/--no-mirror", help="Random horizontal flip. [default: if the labels are flip-invariant]"),
    ] = None,
    time_limit: o.TimeLimit = None,
    model_options: Model,
    force: Annotated[bool, Option("--force", help="Replace the checkpoint, or an unfinished run of it.")] = False,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Train a model, from pretrained weights or from scratch, and write a checkpoint."""
    from mobilefit import api
    from mobilefit.tasks.metrics import format_class_values

    result = api.train(
        replace(model_options, name=model),
        data=data,
        out=out,
        teacher=None if teacher is None else parse_model_spec(teacher),
        epochs=epochs,
        learning_rate=learning_rate,
        mirror=mirror,
        time_limit=time_limit,
        force=force,
        seed=seed,
    )
    if result is None:
        return
    if json:
        return print_json(result)
    metrics = {metric.name: metric.value for metric in result.metrics}
    values = metrics | {"agreement with the teacher": result.agreement}
    scores = ", ".join(f"{name} {value:.1f}%" for name, value in values.items() if value is not None)
    print(f"{result.checkpoint}: {result.epochs:g} epochs on {result.device}")
    print(f"  {scores} on {result.count} validation images")
    if result.by_class:
        print_text(f"  {format_class_values(result.by_class)}")
    for warning in result.warnings:
        print_text(f"  {warning}")
