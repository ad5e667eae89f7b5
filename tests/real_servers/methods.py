"""Methods that use tools and prefill, for the tests on real servers."""

from typing import Literal

from tts_async import Method


def look_up(key: Literal["a", "b"]) -> str:
    """Return the value of key."""
    return f"The value of {key} is 408."


class UseTool(Method):
    async def start(self, turn):
        return await turn.using(tools=[look_up], max_tool_rounds=1, temperature=0).ask("answer")


class Prefill(Method):
    async def start(self, turn):
        return await turn.using(prefill=self.options["prefill"], temperature=0).ask("answer")

    async def advance(self, turn, previous):
        return await turn.continue_reply(await previous[0], "Wait")
