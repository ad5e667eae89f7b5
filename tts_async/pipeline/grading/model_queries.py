"""Requests to the judge and the extractor, which are sent only if no readable response is stored."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import batched
from typing import NamedTuple

import polars as pl
from anyio import to_thread

from tts_async.messages import is_non_answer
from tts_async.models.client.call import Request
from tts_async.pipeline.grading.answers import Answer, StoredAnswers
from tts_async.session.session import Session
from tts_async.store.message_packing import Quote
from tts_async.utils.hashing import stable_hash

# A query with an unreadable response is retried once per later run, up to this many attempts in total.
MAX_ATTEMPTS = 3
_FETCH_BATCH_SIZE = 50_000


class ModelQuery(NamedTuple):
    """A request to `model` about one answer: the name of a prompt, and the values of its placeholders."""

    key: int  # A hash of everything that the response depends on.
    model: str
    prompt: str
    values: Mapping[str, str]


# Takes the benchmark, a response's text and its finish reason. Returns None for an unreadable response.
type ReplyParser[T] = Callable[[str, str, str | None], T | None]


async def run_queries[T](
    session: Session,
    answers: StoredAnswers,
    questions: pl.DataFrame,
    build_query: Callable[[Answer], ModelQuery],
    parse_reply: ReplyParser[T],
) -> dict[int, T | None]:
    """Send the queries in `questions` that need a request, and return the parsed responses by query key.

    `questions` has an answer `key` and a query key, `question`, per row. An unreadable response is None in
    the result, and a query without a response is absent.
    """
    questions = questions.unique("question", maintain_order=True).join(
        answers.index, on="key", maintain_order="left"
    )
    benchmarks = dict(questions.select("question", "benchmark").iter_rows())

    def read_responses() -> tuple[dict[int, T | None], dict[int, int]]:
        return _read_stored_responses(session, benchmarks, parse_reply)

    results, next_attempts = await to_thread.run_sync(read_responses)
    if next_attempts and not session.client.stopped:
        keys = questions.filter(pl.col("question").is_in(list(next_attempts)))["key"]
        await session.client.chat_all(_iter_requests(session, answers, keys, next_attempts, build_query))
        benchmarks = {query_key: benchmarks[query_key] for query_key in next_attempts}
        results |= (await to_thread.run_sync(read_responses))[0]
    return results


def _iter_requests(
    session: Session,
    answers: StoredAnswers,
    keys: pl.Series,
    next_attempts: dict[int, int],
    build_query: Callable[[Answer], ModelQuery],
) -> Iterator[Request]:
    """Yield a request for each answer in `keys`, keyed by its query and its number in `next_attempts`."""
    for answer in answers.iter_answers(keys):
        problem, query = answer.context.problem, build_query(answer)
        yield Request(
            key=stable_hash(query.key, next_attempts[query.key]),
            stage="grade",
            role=query.prompt,
            model=query.model,
            messages=partial(session.prompts.render_messages, query.prompt, query.values),
            quotes=[Quote("question", None, problem.question), Quote("answer", answer.key, answer.text)],
            position={"benchmark": problem.benchmark, "problem": problem.id},
        )


def _read_stored_responses[T](
    session: Session, benchmarks: dict[int, str], parse_reply: ReplyParser[T]
) -> tuple[dict[int, T | None], dict[int, int]]:
    """Parse the stored responses to the queries in `benchmarks`, which maps query keys to benchmarks.

    Return the parsed responses, and the next attempt number of each query that needs another request.
    """
    results: dict[int, T | None] = {}
    next_attempts: dict[int, int] = {}
    unresolved = list(benchmarks)
    for attempt in range(MAX_ATTEMPTS):
        if not unresolved:
            break
        queries_by_call_key = {stable_hash(query_key, attempt): query_key for query_key in unresolved}
        unresolved = []
        for call_key, text, finish_reason in _iter_responses(session, list(queries_by_call_key)):
            query_key = queries_by_call_key.pop(call_key)
            results[query_key] = None
            if not is_non_answer(finish_reason):
                results[query_key] = parse_reply(benchmarks[query_key], text or "", finish_reason)
            if results[query_key] is None:
                unresolved.append(query_key)
        # The queries that were not popped have no stored response for this attempt.
        next_attempts |= dict.fromkeys(queries_by_call_key.values(), attempt)
    return results, next_attempts


def _iter_responses(session: Session, call_keys: list[int]) -> Iterator[tuple[int, str | None, str | None]]:
    """Yield the key, text and finish reason of each stored call in `call_keys`."""
    calls = session.run.open_table("calls")
    for keys in batched(call_keys, _FETCH_BATCH_SIZE, strict=False):
        yield from calls.fetch_rows(list(keys), ["key", "text", "finish_reason"]).unique("key").iter_rows()
