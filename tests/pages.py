"""The examples in a page of the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def extract_commands(page):
    """The words after `mobilefit`."""
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [words[words.index("mobilefit") + 1 :] for words in commands if "mobilefit" in words]
