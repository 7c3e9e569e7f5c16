"""The HTML report, its plots, and notebook display."""

from kodachi.reporting.notebook import render_final_html
from kodachi.reporting.report import write_report
from kodachi.reporting.verdict import format_verdict

__all__ = [
    "format_verdict",
    "render_final_html",
    "write_report",
]
