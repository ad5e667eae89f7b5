"""Tool-integrated self-refine. Run it with tool_refine.toml."""

from tts_async import Method, Reply, State, Turn


class ToolRefine(Method):
    """Let the critic check the answer with Python programs, then revise it (Gou et al., 2024)."""

    async def advance(self, turn: Turn, previous: State) -> Reply:
        answer = await previous[0]
        # Typed functions can be listed beside "python", which runs in the sandbox.
        critic = turn.using(tools=["python"], max_tool_rounds=3)
        critique = await critic.ask("critique", answer=answer)
        return await turn.ask("revise", answer=answer, critique=critique)
