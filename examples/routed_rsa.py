"""RSA that uses its expensive model only when parents disagree. Run it with routed_rsa.toml."""

from collections.abc import Mapping
from typing import ClassVar

from tts_async import Method, Reply, State, Turn


class RoutedRsa(Method):
    """Aggregate with a cheap model if all parents have the same final answer."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 5, "population": 12, "parents": 3}

    async def advance(self, turn: Turn, previous: State) -> Reply:
        parents = [await previous[slot] for slot in turn.sample(len(previous), self.parents)]
        finals = {turn.final(parent) for parent in parents}
        agree = len(finals) == 1 and None not in finals
        asker = turn.using(model=self.options["cheap"]) if agree else turn
        candidates = "\n\n".join(f"Candidate {number}:\n{text}" for number, text in enumerate(parents, 1))
        return await asker.ask("aggregate", candidates=candidates)
