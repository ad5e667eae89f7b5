"""Progress displays on stderr: a live table on a terminal, and log lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tts_async.cli.status_text import format_status, format_status_line
from tts_async.cli.terminal import escape_control_characters, print_message
from tts_async.store.status import Status


class PlainDisplay:
    """A display that prints status lines at increasing intervals, up to five minutes.

    A new stage, and the start or end of an outage, print a line immediately and reset the interval.
    """

    def __init__(self) -> None:
        self._stage = ""
        self._has_outage = False
        self._next_print_time = 0.0
        self._interval_seconds = 0.0

    def show_status(self, status: Status) -> None:
        has_outage = any(pool["outage_seconds"] > 1 for pool in status["endpoints"].values())
        if (status["stage"], has_outage) != (self._stage, self._has_outage):
            self._stage = status["stage"]
            self._has_outage = has_outage
            self._next_print_time = 0.0
            self._interval_seconds = 4.0
        if status["state"] == "running" and self._stage and time.monotonic() >= self._next_print_time:
            self._interval_seconds = min(300.0, 1.25 * self._interval_seconds)
            self._next_print_time = time.monotonic() + self._interval_seconds
            print_message(format_status_line(status))

    def show_message(self, text: str) -> None:
        print_message(text)

    def close(self) -> None:
        pass


class LiveDisplay(PlainDisplay):
    """A display that redraws the full status in place."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self._live.start()

    def show_status(self, status: Status) -> None:
        if sys.stderr.isatty():  # False after the terminal hangs up.
            self._live.update(escape_control_characters(format_status(status)), refresh=True)

    def show_message(self, text: str) -> None:
        if sys.stderr.isatty():
            self._live.console.print(escape_control_characters(text), soft_wrap=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


@contextmanager
def open_display() -> Iterator[PlainDisplay]:
    """Yield a `LiveDisplay` if stderr is a terminal, and a `PlainDisplay` otherwise."""
    display = LiveDisplay() if sys.stderr.isatty() else PlainDisplay()
    try:
        yield display
    finally:
        display.close()
