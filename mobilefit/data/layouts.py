"""Finds the splits of an image directory or table."""

from collections.abc import Callable
from pathlib import Path

from mobilefit.data import csv_files
from mobilefit.data.image_directories import find_layout
from mobilefit.data.image_tables import read_image_table
from mobilefit.data.splits import Layout
from mobilefit.errors import MobilefitError

type LayoutFinder = Callable[[Path], Layout]


def find_image_layout(root: Path) -> Layout:
    """List the images of the directory or CSV table `root`, each labeled with at most one class."""
    if not root.is_file():
        return find_layout(root)
    if root.suffix.lower() not in csv_files.SUFFIXES:
        raise MobilefitError(f"{root} is a file, and not a CSV. Pass an image directory, or a CSV of path and label.")
    return read_image_table(root)
