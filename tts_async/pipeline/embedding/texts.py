"""The text to embed for each answer: its visible reply, or a summary of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import polars as pl

from tts_async.messages import is_non_answer
from tts_async.models.client.call import Request
from tts_async.pipeline.embedding.embedder import EmbeddingInput
from tts_async.session.session import Session
from tts_async.store.message_packing import Quote
from tts_async.store.run import Run
from tts_async.store.snapshot import Snapshot
from tts_async.utils.hashing import stable_hash

# A summary is empty if thinking uses all of max_tokens. It is then resampled, up to this many attempts.
MAX_SUMMARY_ATTEMPTS = 3
_FETCH_BATCH_SIZE = 16_384


def iter_reply_inputs(run: Run, items: pl.DataFrame) -> Iterator[EmbeddingInput]:
    """Yield the visible reply of each of `items` as its embedding input."""
    rows = items.select("key", "analysis_seed", "final")
    for key, seed, final, text in _iter_joined_rows(rows, run.open_table("answers"), ["text"]):
        yield EmbeddingInput(key, seed, _strip_text(text), final)


class Summarizer:
    """The source of one summary per answer and analysis seed, keyed by the answer and its checksum."""

    def __init__(self, session: Session, model: str) -> None:
        self._session, self._model = session, model
        self.identity = stable_hash(
            session.job.models[model].get_identity(), session.prompts.texts["summarize"]
        )
        self._empty_counts: Counter[tuple[int, int]] = Counter()  # By answer key and analysis seed.
        self._empty_replies: list[EmbeddingInput] = []

    @property
    def empty_count(self) -> int:
        """The number of empty summaries seen so far."""
        return self._empty_counts.total()

    @property
    def exhausted_count(self) -> int:
        """The number of items whose summary was empty on every attempt."""
        return sum(count == MAX_SUMMARY_ATTEMPTS for count in self._empty_counts.values())

    def iter_requests(self, items: pl.DataFrame) -> Iterator[Request]:
        """Yield a summary request for each of `items` whose current attempt has no stored response."""
        run = self._session.run
        stored_keys = run.open_table("calls").read_keys().to_frame("call")
        unrequested = self._compute_call_keys(items).join(
            stored_keys, on="call", how="anti", maintain_order="left"
        )
        self._session.progress.set_remaining_calls({self._model: unrequested.height})
        problems = run.read_problems()
        rows = _iter_joined_rows(unrequested, run.open_table("answers"), ["benchmark", "problem", "text"])
        for key, seed, call_key, benchmark, problem, text in rows:
            if not (answer := _strip_text(text)):
                self._empty_replies.append(EmbeddingInput(key, seed, ""))
                continue
            values = {"question": problems[benchmark, problem].question, "answer": answer}
            yield Request(
                key=call_key,
                stage="summarize",
                role="summarize",
                model=self._model,
                messages=partial(self._session.prompts.render_messages, "summarize", values),
                quotes=[Quote("question", None, values["question"]), Quote("answer", key, answer)],
                position={"benchmark": benchmark, "problem": problem},
            )

    def iter_inputs(self, items: pl.DataFrame) -> Iterator[EmbeddingInput]:
        """Yield the stored summaries of `items` as embedding inputs, and count the empty ones.

        A reply never substitutes for its summary: its style alone would separate it from the summaries, which
        would count as an escape from an attractor.
        """
        while self._empty_replies:
            yield self._empty_replies.pop()
        calls = self._session.run.open_table("calls")
        requested = self._compute_call_keys(items).rename({"key": "answer", "call": "key"})
        requested = requested.join(calls.read_keys().to_frame(), on="key", how="semi", maintain_order="left")
        responses = _iter_joined_rows(requested, calls, ["text", "finish_reason"])
        for key, seed, _, text, finish_reason in responses:
            if (summary := _strip_text(text)) and not is_non_answer(finish_reason):
                yield EmbeddingInput(key, seed, summary)
            else:
                self._empty_counts[key, seed] += 1

    def _compute_call_keys(self, items: pl.DataFrame) -> pl.DataFrame:
        """Return `key`, `analysis_seed` and `call`, the key of the current summary request, for `items`.

        Items that have used all MAX_SUMMARY_ATTEMPTS are omitted.
        """

        def compute_call_key(key: int, seed: int, checksum: int | None) -> int | None:
            if (attempt := self._empty_counts[key, seed]) >= MAX_SUMMARY_ATTEMPTS:
                return None
            optional_checksum = [] if checksum is None else [checksum]  # Run format 1 has no checksums.
            return stable_hash("summarize", self.identity, (key, seed), attempt, *optional_checksum)

        rows = items.select("key", "analysis_seed", "checksum").iter_rows()
        call_keys = pl.Series("call", starmap(compute_call_key, rows), pl.Int64)
        return items.select("key", "analysis_seed").with_columns(call_keys).drop_nulls()


def _iter_joined_rows(
    rows: pl.DataFrame, table: Snapshot, columns: Sequence[str]
) -> Iterator[tuple[Any, ...]]:
    """Yield each of `rows` as a tuple, extended with the `columns` that `table` has for its `key`."""
    for batch in rows.iter_slices(_FETCH_BATCH_SIZE):
        stored = table.fetch_rows(batch["key"].to_list(), ["key", *columns])
        yield from batch.join(stored, on="key", maintain_order="left").iter_rows()


def _strip_text(text: str | None) -> str:
    return (text or "").strip()
