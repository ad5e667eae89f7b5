"""Errors that are reported to the user. Each message states the cause, the location and the fix."""


class TtsError(Exception):
    """An error whose message is printed without a traceback."""

    exit_code = 1


class InputError(TtsError):
    """An invalid job, file, API key or model name. Repeating the command fails until it is corrected."""

    exit_code = 2


class Halted(TtsError):
    """A run that stopped before it was complete. No data is lost, and the same command resumes it."""

    exit_code = 3
