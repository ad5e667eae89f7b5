from tts_async import Method

API_KEY = "not-a-real-key-2"


class Twice(Method):
    """Critique, then revise."""

    async def advance(self, turn, previous):
        answer = await previous[0]
        critique = await turn.ask("critique", answer=answer)
        return await turn.ask("revise", answer=answer, critique=critique) if API_KEY else answer

    def output(self, state):
        return state[:1]
