"""Extraction of final answers by a model, for replies in which the grader's rules find none."""

import re

import polars as pl

from tts_async.datasets.multiple_choice import OPTION_LETTERS
from tts_async.graders.choice import Choice
from tts_async.graders.final_answer import extract_stated_answer
from tts_async.pipeline.grading.answers import Answer, StoredAnswers
from tts_async.pipeline.grading.model_queries import ModelQuery, run_queries
from tts_async.session.session import Session
from tts_async.utils.hashing import stable_hash

_QUOTE = re.compile(r"<quote>(.{1,2000}?)</quote>", re.DOTALL)


def needs_extractor(answer: Answer, final: str | None) -> bool:
    """Return whether to send `answer` to the extractor, given the `final` that the rules found.

    Truncated replies are excluded, because the extractor would find only an intermediate result.
    """
    context = answer.context
    if not context.config.extractor_version or answer.finish_reason == "length" or not answer.text.strip():
        return False
    if not final:
        return True
    if context.config.is_custom:
        return False
    # A multiple-choice answer that names no option also needs the extractor.
    return isinstance(context.grader, Choice) and not context.grader.parse_letters(final)


def build_extractor_query(answer: Answer) -> ModelQuery:
    """Return the extractor query for `answer`.

    It omits the gold answer, so correcting a gold answer causes no new request.
    """
    config, question = answer.context.config, answer.context.problem.question
    values = {"question": question, "answer": answer.text, "fence": f"DATA-{stable_hash(answer.text):016x}"}
    key = stable_hash(config.extractor_version, question, answer.text)
    return ModelQuery(key, config.settings.extractor or "", "extract_answer", values)


async def run_extractor(
    session: Session, answers: StoredAnswers, questions: pl.DataFrame
) -> dict[int, str | None]:
    """Run the extractor on `questions`, which has the columns `key` and `question`.

    Return the extractor's replies by answer key. A truncated or empty reply is None.
    """
    replies = await run_queries(session, answers, questions, build_extractor_query, _parse_complete_reply)
    return {key: replies[question] for key, question in questions.iter_rows() if question in replies}


def _parse_complete_reply(benchmark: str, reply: str, finish_reason: str | None) -> str | None:
    return None if finish_reason == "length" else reply.strip() or None


def parse_extractor_reply(reply: str, answer: Answer) -> str | None:
    """Return the final answer named in the extractor's `reply`, in the format of the grader's rules.

    Small models may solve the problem instead of reading `answer`. The result is therefore None unless the
    text of `answer` contains the named answer, its option's text, or the words quoted as evidence.
    """
    quote, remainder = _QUOTE.search(reply), _QUOTE.sub("", reply).strip()
    named_answer = extract_stated_answer(remainder) or remainder
    if not named_answer or named_answer.strip(".*").upper() == "NONE":
        return None
    context, evidence = answer.context, [named_answer, quote[1] if quote else ""]
    final: str | None = named_answer
    if not context.config.is_custom:
        final = context.grader.extract(f"<answer>{named_answer}</answer>", "stop")
        if final and isinstance(context.grader, Choice):
            options = dict(zip(OPTION_LETTERS, context.problem.choices, strict=False))
            evidence += [final, options.get(final, "")]
    return final if any(_contains_phrase(answer.text, phrase) for phrase in evidence) else None


def _contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `text` contains `phrase` as whole words, ignoring differences in whitespace."""
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    flags = re.IGNORECASE if len(phrase) > 1 else re.NOFLAG  # The label "A" must not match "a".
    # U+3040 to U+9FFF are Japanese and Chinese characters, which need no space at a word boundary.
    return bool(
        pattern and re.search(rf"(?<![^\W\u3040-\u9fff]){pattern}(?![^\W\u3040-\u9fff])", text, flags)
    )
