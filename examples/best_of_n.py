"""Best-of-N with a verifier model. Run it with best_of_n.toml."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async import Candidate, Method, Reply, Turn

WORTH = {"sure": 1.0, "likely": 0.5, "impossible": 0.0}


class BestOfN(Method):
    """Have a second model rate N independent answers, and output the one with the highest rating."""

    sizes: ClassVar[Mapping[str, int]] = {"population": 8}
    independent = True

    async def start(self, turn: Turn) -> Reply:
        answer = await turn.ask("answer")
        verifier = turn.using(model=self.options["verifier"], temperature=0)
        rating = await verifier.ask("verify", answer=answer)
        words = re.findall(r"\b(?<!not )(sure|likely|impossible)\b", rating.text.lower())
        return answer.with_score(WORTH[words[-1]] if words else 0)

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        best = max(answer.score or 0 for answer in state)
        return [answer for answer in state if answer.score == best]
