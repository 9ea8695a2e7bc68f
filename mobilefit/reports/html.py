"""The report as one self-contained HTML page."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2

from mobilefit.reports import axes, breakdown, findings, formatting, fusion_diagram, plots
from mobilefit.reports.comparison_schema import group_by_target, join_origin
from mobilefit.reports.contents import ReportContents


def render_html(contents: ReportContents) -> str:
    # The content security policy allows only this script, by its hash, and blocks all requests.
    script = (files(__package__) / "templates" / "table.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _load_template().render(contents=contents, script=script, script_hash=script_hash)


@cache
def _load_template() -> jinja2.Template:
    """Cached, because a run renders its report after each target, and compiling takes longer than rendering."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: value for name, value in vars(formatting).items() if name.startswith("format_")})
    environment.globals.update(
        axes=axes,
        findings=findings,
        plots=plots,
        breakdown=breakdown,
        fusion_diagram=fusion_diagram,
        group_by_target=group_by_target,
        join_origin=join_origin,
    )
    return environment.get_template("report.html")
