from mobilefit.cli import options as o
from mobilefit.cli.output import format_millions, print_json, print_table


def list_models(*, json: o.Json = False) -> None:
    """List the built-in networks and their pretrained weights."""
    from mobilefit import api

    zoo = api.models()
    if json:
        return print_json(zoo)
    rows = []
    for model in zoo:
        weights = [*model.weights, *(["--weights PATH, a torchvision file"] if model.torchvision_files else [])]
        rows.append([model.name, format_millions(model.macs), format_millions(model.params), "\n".join(weights)])
    print_table(["model", "MACs", "parameters", "pretrained weights"], rows)
