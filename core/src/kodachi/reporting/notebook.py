"""The notebook display of a final result."""

from kodachi.html import render_notebook_cell
from kodachi.model_selection import Final
from kodachi.reporting.verdict import format_verdict


def render_final_html(final: Final) -> str:
    """Return the verdict, test scores and notes as HTML."""
    verdict = format_verdict(final)
    notes = [
        verdict.metric_summary,
        verdict.score_details,
        *verdict.warnings,
        final.threshold,
        *final.notes,
    ]
    return render_notebook_cell(verdict.headline, final.scores, notes)
