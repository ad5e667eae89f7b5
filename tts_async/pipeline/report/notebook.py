"""The HTML that Jupyter displays for a `Run`."""

from html import escape

from tts_async.errors import InputError
from tts_async.pipeline.report.summary import summarize_run
from tts_async.store.run import Run


def render_run(run: Run) -> str:
    """Return the main findings and the summary table of `run`, or the reason why it has none yet."""
    try:
        summary = summarize_run(run)
    except InputError as error:
        return f"<p>{escape(str(error))}</p>"
    paragraphs = "".join(map(_render_sentence, summary.sentences))
    rows = "".join(_render_row(row, "td" if index else "th") for index, row in enumerate(summary.table))
    notes = "<br>".join(map(escape, [*summary.notes, f"Run directory: {run.directory}"]))
    content = f"{paragraphs}<table>{rows}</table><small>{notes}</small>"
    # The classes keep MathJax from typesetting the text between two dollar amounts.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _render_sentence(text: str) -> str:
    """Return `text` as a paragraph, which is indented if `text` is."""
    if text.startswith(" "):
        return f'<p style="margin-left:2em">{escape(text.strip())}</p>'
    return f"<p>{escape(text)}</p>"


def _render_row(cells: list[str], cell_tag: str) -> str:
    html = "".join(f"<{cell_tag}>{escape(cell)}</{cell_tag}>" for cell in cells)
    return f"<tr>{html}</tr>"
