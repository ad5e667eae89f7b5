"""The method whose tool loop `client_cpu` measures. peers/with_inspect_ai.py has the same tool."""

from tts_async import Method, Reply, Turn


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class UseTool(Method):
    async def start(self, turn: Turn) -> Reply:
        return await turn.using(tools=[add]).ask("answer")
