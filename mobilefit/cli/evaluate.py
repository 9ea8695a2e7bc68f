from dataclasses import replace

from mobilefit.cli import options as o
from mobilefit.cli.output import print_json, print_text
from mobilefit.errors import MobilefitError
from mobilefit.networks.model import Model


@o.expand_model_options(exclude=("width", "weights"))
def evaluate(
    file: o.File,
    *,
    data: o.Data,
    model_options: Model,
    json: o.Json = False,
) -> None:
    """Measure a .tflite or .onnx classifier's top-1, or a detector's mAP, in its real runtime."""
    from mobilefit import api

    result = api.eval(replace(model_options, name=str(file)), data=data)
    if json:
        print_json(result)
    else:
        for line in result.format_lines():
            print_text(line)
    if result.failure:
        raise MobilefitError(result.failure)
