"""The structured log of a run, with credentials removed."""

import os
from collections.abc import Collection
from contextlib import suppress

import orjson
import structlog
from structlog.typing import FilteringBoundLogger

from tts_async.utils.redaction import redact_text


class _LogFile:
    """A structlog target that writes each line with one system call, after removing `secrets`.

    If the disk is full, the line is dropped, so that the run can stop cleanly.
    """

    def __init__(self, descriptor: int, secrets: Collection[str]) -> None:
        self._descriptor, self._secrets = descriptor, secrets

    def info(self, line: bytes) -> None:
        with suppress(OSError):
            os.write(self._descriptor, redact_text(line.decode(), self._secrets).encode() + b"\n")

    debug = warning = error = info


def create_logger(descriptor: int, secrets: Collection[str]) -> FilteringBoundLogger:
    logger: FilteringBoundLogger = structlog.wrap_logger(
        _LogFile(descriptor, secrets),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(orjson.dumps),
        ],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
    )
    return logger
