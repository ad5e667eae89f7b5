"""The `[analysis]` table."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tts_async.config.section import Section

# A larger tree is neither embedded nor searched for attractors, because clustering takes quadratic time.
MAX_SEARCHED_TREE_ANSWERS = 2000


class AnalysisSettings(Section):
    """How answers are embedded, clustered and searched for attractors."""

    summarizer: str | None = None
    embedder: str | None = None
    # Used if `embedder` is unset. If this is unset too, an existing run keeps its stored value.
    local_embedder: Literal["words", "minilm"] | None = None
    embedding_prefix: str = ""
    group_by: Literal["embedding", "final_answer"] = "embedding"
    seed: NonNegativeInt = 0
    # The analysis is repeated with `seed + 1` on this many problems of each benchmark.
    stability_problems: NonNegativeInt = 0
    # An attractor is left with a probability below `eps0`, and reached with one above 1 - `eps1`.
    eps0: float = Field(0.1, gt=0, lt=1)
    eps1: float = Field(0.1, gt=0, lt=1)
    answers_per_cluster: PositiveInt = 12
    shuffles: NonNegativeInt = 10
    # `eps0` and `answers_per_cluster` are each varied on this many problems of each benchmark.
    sweep_problems: NonNegativeInt = 25

    @property
    def effective_local_embedder(self) -> str:
        """`local_embedder` or its default. Summaries get MiniLM, because word counts miss paraphrases."""
        return self.local_embedder or ("minilm" if self.summarizer else "words")
