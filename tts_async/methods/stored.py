"""The method whose trajectories are copied from another run, so that a fork can continue them."""

from collections.abc import Mapping
from typing import ClassVar

from tts_async.methods.method import Method, Reply, State, Turn

STORED_METHOD = "stored"


class Stored(Method):
    """Makes no call: `session.stored_trajectories` copies its answers before generation starts."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 60, "population": 1}

    async def start(self, turn: Turn) -> Reply:
        """Return a placeholder for the dry run. In a run, the first state has always been copied."""
        return Reply("")

    async def advance(self, turn: Turn, previous: State) -> Reply:
        """End the trajectory, because the other run has no further state to copy."""
        return turn.end()
