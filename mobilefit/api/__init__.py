"""The public functions: one per command, with the same name. All raise `MobilefitError` on invalid input.

Common keywords: `format` and `precision` override the target's, `devices` is a devices.yaml with more targets, `seed`
seeds the split and the sampling, `fast` uses fewer images and no training, and `force` replaces conflicting files.
Reports have no dataset image unless `report_images` is set, and no absolute path unless `report_paths` is.
Pipelines that need torch are imported lazily, so that the other functions start quickly.
"""

from mobilefit.api.exporting import export
from mobilefit.api.fitting import fit, prune, search
from mobilefit.api.fusing import fuse
from mobilefit.api.inspecting import eval, inspect, predict
from mobilefit.api.profiling import devices, devices_add, devices_check, profile
from mobilefit.api.reporting import report
from mobilefit.api.training import train
from mobilefit.api.zoo import models
from mobilefit.errors import MobilefitError
from mobilefit.networks.model import Model
from mobilefit.reports.schema import FitFailed

__all__ = [
    "FitFailed",
    "MobilefitError",
    "Model",
    "devices",
    "devices_add",
    "devices_check",
    "eval",
    "export",
    "fit",
    "fuse",
    "inspect",
    "models",
    "predict",
    "profile",
    "prune",
    "report",
    "search",
    "train",
]
