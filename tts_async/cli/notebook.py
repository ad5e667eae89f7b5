"""The display of a run's progress and findings in Jupyter."""

import sys
from html import escape
from typing import Any

from tts_async.cli.display import PlainDisplay
from tts_async.cli.status_text import format_status
from tts_async.cli.terminal import escape_control_characters
from tts_async.store.status import Status


class NotebookDisplay(PlainDisplay):
    """A progress bar above the full status, updated in place in the output of the cell that creates it."""

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._status: Status | None = None
        self._handle = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def show_status(self, status: Status) -> None:
        self._status = status
        self._update_output()

    def show_message(self, text: str) -> None:
        self._messages.append(text)
        self._update_output()

    def _update_output(self) -> None:
        lines, bar = list(self._messages), ""
        if self._status:
            lines.append(format_status(self._status))
            done, planned = (self._status["answers"][name] for name in ("done", "planned"))
            bar = f'<progress value="{done}" max="{planned}" style="width:100%"></progress>'
        text = escape_control_characters("\n".join(lines))
        html = f'{bar}<pre style="white-space:pre-wrap">{escape(text)}</pre>'
        self._handle.update({"text/plain": text, "text/html": html}, raw=True)


def create_display() -> PlainDisplay:
    """Return a `NotebookDisplay` in a Jupyter kernel, and a `PlainDisplay` elsewhere."""
    ipython: Any = sys.modules.get("IPython")
    return NotebookDisplay() if ipython and hasattr(ipython.get_ipython(), "kernel") else PlainDisplay()
