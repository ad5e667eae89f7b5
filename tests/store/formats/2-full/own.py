from tts_async import Method


class Twice(Method):
    async def advance(self, turn, previous):
        if turn.step == 3:
            return turn.end()
        latest = await previous[0]
        again = await turn.after(latest).ask("answer")
        return again.with_score(await turn.once(len, again.text))
