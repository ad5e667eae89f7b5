"""The `tts-async` command line: argument parsing, signal handling and terminal output."""

import sys
from io import TextIOWrapper

from tts_async.errors import TtsError


def main() -> None:
    """Run the command line. A TtsError is printed without a traceback, and sets the exit code."""
    from tts_async.cli.app import app
    from tts_async.cli.terminal import print_message
    from tts_async.store.files import halt_on_full_disk

    if isinstance(sys.stdout, TextIOWrapper):
        # Escape the characters that the locale cannot encode, as stderr does.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with halt_on_full_disk():
            app()
    except TtsError as error:
        print_message(str(error))
        sys.exit(error.exit_code)
