"""Instruction counts of lowered graphs, cached on disk so that a resumed or repeated run emulates only new files."""

import hashlib
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph

from .counter import open_counter
from .install import RUNTIMES


def count_graphs(lowered_graphs: Iterable[Graph], lowering: Lowering, work_directory: Path) -> list[int]:
    """The instruction count of each of `lowered_graphs` on `lowering.backend`, cached in `work_directory`."""
    work_directory.mkdir(parents=True, exist_ok=True)
    counts, count_instructions = [], None
    with ExitStack() as stack:
        database = stack.enter_context(closing(sqlite3.connect(work_directory / "counts.db", 60, autocommit=True)))
        database.execute("CREATE TABLE IF NOT EXISTS counts (key TEXT PRIMARY KEY, count INTEGER)")
        for graph in lowered_graphs:
            content = write_timing_model(graph, lowering)
            key = f"{lowering.backend} {RUNTIMES} {hashlib.sha256(content).hexdigest()}"
            if not (row := database.execute("SELECT count FROM counts WHERE key = ?", [key]).fetchone()):
                count_instructions = count_instructions or stack.enter_context(
                    open_counter(lowering.backend, patched=True)
                )
                row = (count_instructions(content),)
                database.execute("INSERT OR REPLACE INTO counts VALUES (?, ?)", [key, *row])
            counts.append(row[0])
    return counts
