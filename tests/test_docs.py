"""Check the commands, Python calls, options and links in the README and docs/."""

import ast
import inspect
import re

import pytest
import typer

from mobilefit import api
from mobilefit.cli import app
from tests.pages import ROOT, extract_code_blocks, extract_commands

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = typer.main.get_command(app)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def walk_commands(command=CLI, path=()):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, (*path, name))


@pytest.mark.parametrize("arguments", [line for page in PAGES for line in extract_commands(page)], ids=" ".join)
def test_documented_command_parses(arguments):
    matches = {path: command for path, command in walk_commands() if tuple(arguments[: len(path)]) == path}
    path = max(matches, key=len)
    assert path
    assert "*" not in "".join(arguments), "the shell would expand the glob"
    matches[path].make_context(path[-1], arguments[len(path) :])


def test_documented_options_match_cli():
    parameters = [parameter for _, command in walk_commands() for parameter in command.params]
    names = {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}
    documented = set(re.findall(r"--[a-z][a-z0-9-]+", (ROOT / "docs/commands.md").read_text("utf-8")))
    assert documented == {name for name in names if name.startswith("--")}


@parametrize_pages
def test_python_calls_match_api_signatures(page):
    for node in (node for block in extract_code_blocks(page, "python") for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("api."):
            keywords = {keyword.arg: 0 for keyword in node.keywords}
            inspect.signature(getattr(api, node.func.attr)).bind(*node.args, **keywords)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in get_anchors(target), f"{file}#{anchor}"


def test_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/\w+\.md)\)", PAGES[0].read_text("utf-8")))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
