"""Reports as one HTML page that needs no other file and runs no script."""

from collections.abc import Sequence
from functools import cache

import jinja2

from parity.report import plots, wording
from parity.report.data import ReportData
from parity.report.diffs import diffs


def render(reports: Sequence[ReportData]) -> str:
    return _templates().get_template("page.html").render(reports=reports)


def fragment(reports: Sequence[ReportData]) -> str:
    """The page's body, styled so that it leaves a surrounding notebook alone."""
    return _templates().get_template("reports.html").render(reports=reports)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("parity.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: wording.printable_lines(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(wording=wording, plots=plots, diffs=diffs)
    return templates
