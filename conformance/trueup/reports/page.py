"""One self-contained HTML page."""

from html import escape

from trueup.reports import markdown
from trueup.reports.report import Report


def render(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8><title>trueup</title><pre>{escape(markdown.render(report))}</pre>"
