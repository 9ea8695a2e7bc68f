"""Progress on stderr through the "mobilefit" logger: a live bar on a terminal, and an occasional line in a log."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

_LOG_INTERVAL_S = 10
_MAX_LISTED_NAMES = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class SizedIterable[T](Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


logger = logging.getLogger("mobilefit")
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would execute in a label or a file name."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_names(names: Sequence[str]) -> str:
    """The first of `names`, quoted, and the count of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (
        omitted_count > 0
    )


def track_progress[T](items: SizedIterable[T], description: str) -> Iterable[T]:
    """Yield `items`, and show the count and the remaining time after `description`."""
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        return _log_progress(items, description)
    from rich import console, markup, progress

    label = markup.escape(escape_control_characters(description))
    return progress.track(items, label, console=console.Console(stderr=True), transient=True)


def _log_progress[T](items: SizedIterable[T], description: str) -> Iterator[T]:
    start_time = last_log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_S and count < len(items):
            remaining_s = (now - start_time) / count * (len(items) - count)
            logger.info(f"{description}: {count}/{len(items)}, about {remaining_s:.0f} s left")
            last_log_time = now
