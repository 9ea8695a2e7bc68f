import logging
from pathlib import Path

import pytest

from mobilefit.errors import format_option, use_interface
from mobilefit.progress import logger


@pytest.mark.parametrize(
    ("arguments", "api_text", "cli_text"),
    [
        (("max_drop",), "`max_drop`", "--max-drop"),
        (("precision", "float32"), "precision='float32'", "--precision float32"),
        (("epochs", 0), "epochs=0", "--epochs 0"),
        (("out", Path("models")), "out='models'", "--out models"),
        (("force", True), "force=True", "--force"),
        (("mirror", False), "mirror=False", "--no-mirror"),
    ],
)
def test_option_is_spelled_for_the_active_interface(arguments, api_text, cli_text):
    with use_interface("cli"):
        assert format_option(*arguments) == cli_text
    assert format_option(*arguments) == api_text


def test_progress_is_silenced_by_the_logger_level(capsys):
    logger.info("shown")
    logging.getLogger("mobilefit").setLevel(logging.WARNING)
    try:
        logger.info("hidden")
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr().err == "shown\n"
