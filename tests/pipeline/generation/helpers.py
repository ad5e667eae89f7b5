"""Helpers for tests that run a custom method or interrupt a run."""

from tests.harness import make_error_response

CONTEXT_OVERFLOW_MESSAGE = "This model's maximum context length is 2048 tokens."
_METHOD_TEMPLATE = """
import asyncio
from tts_async import Method

class Mine(Method):
    async def advance(self, turn, previous):
        answer = await previous[0]
        {}
"""


def write_custom_method(harness, advance_body):
    """Write a three-state job whose method runs `advance_body`, with its parent in the variable `answer`."""
    (harness.directory / "mine.py").write_text(_METHOD_TEMPLATE.format(advance_body))
    harness.write_job(experiment='method = "mine.py:Mine"\nstates = 3')


def fail_requests_after(harness, success_count, *, status=400, message="no", script=lambda body: None):
    """Make the server answer the first `success_count` requests of a run with `script`, and fail the rest."""
    harness.server.script = lambda body: (
        make_error_response(status, message) if len(harness.server.requests) > success_count else script(body)
    )
