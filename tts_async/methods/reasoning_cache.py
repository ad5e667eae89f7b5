from tts_async.methods.method import Method, Reply, State, Turn


class ReasoningCache(Method):
    """Merge the latest answer into a summary, then answer from the summary alone (Wu et al., 2026)."""

    async def advance(self, turn: Turn, previous: State) -> Reply:
        latest = await previous[0]
        summary = await turn.ask(
            "cache_summary",
            summary=latest.notes.get("summary", ""),
            answer=f"{latest.thinking}\n\n{latest.text}".strip(),
        )
        answer = await turn.ask("cache_answer", summary=summary)
        return answer.with_notes(summary=summary)
