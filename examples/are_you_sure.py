"""A method that continues one chat across states. Run it with are_you_sure.toml."""

from collections.abc import Mapping
from typing import ClassVar

from tts_async import Method, Reply, State, Turn


class AreYouSure(Method):
    """Challenge the latest answer until the model has confirmed it twice in a row."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 6}

    async def advance(self, turn: Turn, previous: State) -> Reply:
        latest = await previous[0]
        held = int(latest.notes.get("held", 0))
        if held == 2:
            return turn.end()
        again = await turn.after(latest).ask("are_you_sure")
        same = turn.final(again) is not None and turn.final(again) == turn.final(latest)
        return again.with_notes(held=held + 1 if same else 0)
