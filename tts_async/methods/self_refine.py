from tts_async.methods.method import Method, Reply, State, Turn


class SelfRefine(Method):
    """Critique the latest answer, then revise it (Madaan et al., 2023)."""

    async def advance(self, turn: Turn, previous: State) -> Reply:
        answer = await previous[0]
        critique = await turn.ask("critique", answer=answer)
        return await turn.ask("revise", answer=answer, critique=critique)
