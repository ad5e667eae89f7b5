"""Budget forcing with "Wait". Run it with budget_forcing.toml."""

from tts_async import Method, Reply, State, Turn


class BudgetForcing(Method):
    """Reopen the model's thinking once per state, so that it thinks longer (Muennighoff et al., 2025)."""

    async def advance(self, turn: Turn, previous: State) -> Reply:
        return await turn.continue_reply(await previous[0], "Wait")
