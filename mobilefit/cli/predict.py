from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mobilefit.cli import options as o
from mobilefit.cli.output import print_json, print_text
from mobilefit.networks.model import Model


@o.expand_model_options(exclude=("width", "weights"))
def predict(
    file: o.File,
    images: Annotated[
        list[str], Argument(metavar="IMAGE...", help="For a fused model, NAME=PATH or NAME=1.5,2 of each modality.")
    ],
    *,
    top: Annotated[int, Option(help="The number of classes per image.")] = 5,
    min_score: Annotated[float, Option(help="The minimum score of a detector's box.")] = 0.4,
    out: Annotated[Path, Option(help="The directory in which a detector's boxes are drawn.")] = Path("boxes"),
    force: Annotated[bool, Option("--force", help="Replace files there that are not earlier drawings.")] = False,
    model_options: Model,
    json: o.Json = False,
) -> None:
    """Classify images with any .tflite or .onnx classifier, or draw a detector's boxes."""
    from mobilefit import api

    model = replace(model_options, name=str(file))
    predictions = api.predict(model, images, top=top, min_score=min_score, out=out, force=force)
    if json:
        return print_json(predictions)
    for prediction in predictions:
        for line in prediction.format_lines():
            print_text(line)
