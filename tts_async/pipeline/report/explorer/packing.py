"""Selects the problems that an offline page includes, and compresses their documents for embedding in it."""

import base64
import gzip
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, dropwhile, zip_longest
from typing import NamedTuple

import orjson
import polars as pl

from tts_async.datasets.problem import shuffle_with_seed
from tts_async.errors import InputError
from tts_async.pipeline.report.explorer.problems import (
    EXCLUSIVE_COLUMNS,
    build_problem_table,
    build_questions_document,
)
from tts_async.pipeline.report.explorer.programs import Highlighter
from tts_async.pipeline.report.explorer.steps import (
    IS_GENERATION_CALL,
    StepRows,
    build_steps_document,
    read_steps,
)
from tts_async.pipeline.report.explorer.trajectories import ProblemId, build_problem_documents, match_problems
from tts_async.pipeline.report.formatting import join_names
from tts_async.pipeline.report.results import Results, Row
from tts_async.store.schemas import GROUP_COLUMNS

MAX_TABLE_ROWS = 5000
# These limits apply to the random sample, and separately to the problems that the report links to.
MAX_SAMPLE_PROBLEMS = 500
MAX_SAMPLE_ANSWERS = 100_000
# The replies of a larger problem are not read, because packing them would take minutes or gigabytes.
MAX_REPLY_COUNT = 20_000
MAX_REPLY_BYTES = 500_000_000
_MAX_QUESTIONS_SHARE = 0.2  # Of the page's size. Long questions are embedded only for the text filter.
_ANSWERS_PER_BATCH = 4000
_ELEMENT_OVERHEAD_BYTES = 80  # The <script> tag around a document.


class _ProblemStatus(NamedTuple):
    answer_count: int
    is_finished: bool  # Whether all of its trajectories are finished.


type _Statuses = dict[ProblemId, _ProblemStatus]
type _StepsByGroup = dict[tuple[str, ...], StepRows]


@dataclass(frozen=True)
class PackedDocuments:
    """The documents of an offline page, and the number of problems that they cover."""

    # By key. They are base64-encoded, so that no model text can close the <script> element.
    documents: dict[str, str]
    analysed_count: int = 0  # Problems in the run that have analysed answers.
    oversized_count: int = 0  # Problems whose trajectories or replies are omitted because of their size.
    listed_count: int = 0  # Problems in the problem table.
    with_trajectories_count: int = 0
    with_replies_count: int = 0
    max_text_length: int | None = None  # If set, longer texts have lost their middle.


NO_DOCUMENTS = PackedDocuments({})


def pack_sample(results: Results, max_bytes: int) -> PackedDocuments:
    """Pack the problem table, a sample's trajectories, and as many of its replies as fit in `max_bytes`."""
    run = results.run
    statuses = _read_problem_statuses(results)
    shuffled = _shuffle_problems(results, statuses)
    eligible = [problem for problem in shuffled if statuses[problem].answer_count <= MAX_SAMPLE_ANSWERS]
    sample = _limit_problems(eligible, statuses, MAX_SAMPLE_ANSWERS)
    # The problems that the report links to are added to the sample, but without their replies.
    linked = _find_linked_problems(results).difference(sample)
    linked_in_order = [problem for problem in eligible if problem in linked]
    included = sample + _limit_problems(linked_in_order, statuses, MAX_SAMPLE_ANSWERS)
    listed = None  # The problems in the problem table. None lists all of them.
    if run.open_table("problems").count_rows() > MAX_TABLE_ROWS:
        listed = list(dict.fromkeys(included + shuffled))[:MAX_TABLE_ROWS]
    table = build_problem_table(run, results, listed)
    documents = {_build_key("problems"): _compress_document(table)} | _pack_trajectories(results, included)
    questions = build_questions_document(run, listed, int(_MAX_QUESTIONS_SHARE * max(0, max_bytes)))
    documents[_build_key("questions")] = _compress_document(questions)
    readable = _drop_oversized_replies(results, sample, statuses)
    replies, max_text_length = _pack_replies_within(
        results, readable, statuses, max_bytes - _count_bytes(documents)
    )
    for problem_documents in replies:
        documents |= problem_documents
    return PackedDocuments(
        documents,
        analysed_count=len(statuses),
        oversized_count=len(shuffled) - len(eligible) + len(sample) - len(readable),
        listed_count=len(table["problems"]["id"]),
        with_trajectories_count=len(included),
        with_replies_count=len(replies),
        max_text_length=max_text_length,
    )


def pack_problem(results: Results, problem: ProblemId) -> PackedDocuments:
    """Pack the trajectories and all replies of `problem`, with no size limit."""
    groups = _split_by_group(read_steps(results.run, results, match_problems([problem])))[problem]
    documents = _pack_trajectories(results, [problem]) | _pack_replies(groups, Highlighter())
    return PackedDocuments(documents, analysed_count=1, with_trajectories_count=1, with_replies_count=1)


def find_problem(results: Results, name: str) -> ProblemId:
    """Return the problem that `name` identifies, as benchmark/id or as an id. An id may contain slashes.

    Raise `InputError` if `name` is unknown or ambiguous, or if the problem has no analysed answers.
    """
    directory = results.run.directory
    problems: list[ProblemId] = (
        results.run.open_table("problems").read().select("benchmark", "problem").rows()
    )
    matches = [problem for problem in problems if "/".join(problem) == name]
    matches = matches or [problem for problem in problems if problem[1] == name]
    if not matches:
        examples = f" Its problems are {_join_problem_names(problems)}." if problems else ""
        raise InputError(f"{directory} has no problem {name!r}.{examples}")
    if len(matches) > 1:
        raise InputError(
            f"Several benchmarks have a problem {name!r}. Specify one of {_join_problem_names(matches)}."
        )
    if matches[0] not in _read_problem_statuses(results):
        raise InputError(
            f"Problem {name!r} has no analysed answers yet. Run `tts-async analyze {directory}`."
        )
    return matches[0]


def _join_problem_names(problems: list[ProblemId]) -> str:
    return join_names([repr("/".join(problem)) for problem in problems])


def _pack_trajectories(results: Results, problems: Sequence[ProblemId]) -> dict[str, str]:
    documents = build_problem_documents(results.run, results, problems)
    return {
        _build_key("problem", *problem): _compress_document(document)
        for problem, document in zip(problems, documents, strict=True)
    }


def _pack_replies(
    groups: _StepsByGroup, highlighter: Highlighter, max_text_length: int | None = None
) -> dict[str, str]:
    return {
        _build_key("steps", *group): _compress_document(
            build_steps_document(steps, highlighter, max_text_length)
        )
        for group, steps in groups.items()
    }


def _drop_oversized_replies(
    results: Results, problems: list[ProblemId], statuses: _Statuses
) -> list[ProblemId]:
    """Return the `problems` within `MAX_REPLY_COUNT`, starting at the first one within `MAX_REPLY_BYTES`.

    Measuring scans the texts. `_pack_replies_within` estimates the size of later problems from the first one.
    """

    def is_too_long(problem: ProblemId) -> bool:
        is_selected = match_problems([problem])
        byte_count = (pl.col("text", "thinking").str.len_bytes().cast(pl.Int64)).sum()
        scans = (
            results.run.open_table("answers").scan().filter(is_selected),
            results.run.open_table("calls").scan().filter(is_selected, IS_GENERATION_CALL),
        )
        # An answer usually repeats a call's reply, and an imported answer has no call.
        totals = (sum(scan.select(byte_count).collect(engine="streaming").row(0)) for scan in scans)
        return any(total > MAX_REPLY_BYTES for total in totals)

    candidates = (problem for problem in problems if statuses[problem].answer_count <= MAX_REPLY_COUNT)
    return list(dropwhile(is_too_long, candidates))


def _pack_replies_within(
    results: Results, problems: list[ProblemId], statuses: _Statuses, max_bytes: int
) -> tuple[list[dict[str, str]], int | None]:
    """Return the packed replies of each of the first `problems` that fit in `max_bytes`, and the text limit.

    The first problem is always included. If it does not fit, its texts are truncated until it does.
    """
    packed: list[dict[str, str]] = []
    used_bytes = packed_answer_count = 0
    highlighter = Highlighter()
    steps_iterator = _iter_problem_steps(results, problems, statuses)
    for problem in problems:
        answer_count = statuses[problem].answer_count
        free_bytes = max_bytes - used_bytes
        # Reading a problem can take seconds, so first estimate its size from the bytes per answer so far.
        if packed and answer_count * used_bytes > free_bytes * packed_answer_count:
            break
        groups = next(steps_iterator)
        documents = _pack_replies(groups, highlighter)
        if _count_bytes(documents) > free_bytes:
            if packed:
                break
            max_text_length = _find_max_text_length(groups)
            while True:
                # Scale the limit to the free space, less 20% so that few iterations are needed.
                max_text_length = int(max_text_length * 0.8 * max(0, free_bytes) / _count_bytes(documents))
                documents = _pack_replies(groups, highlighter, max_text_length)
                if _count_bytes(documents) <= free_bytes or max_text_length == 0:
                    return [documents], max_text_length
        packed.append(documents)
        used_bytes += _count_bytes(documents)
        packed_answer_count += answer_count
    return packed, None


def _iter_problem_steps(
    results: Results, problems: list[ProblemId], statuses: _Statuses
) -> Iterator[_StepsByGroup]:
    """Yield the steps of each of `problems`. Each read scans the tables, so small problems are batched."""
    while batch := _limit_problems(problems, statuses, _ANSWERS_PER_BATCH):
        problems = problems[len(batch) :]
        steps_by_problem = _split_by_group(read_steps(results.run, results, match_problems(batch)))
        yield from (steps_by_problem.pop(problem, {}) for problem in batch)


def _split_by_group(steps: StepRows) -> dict[ProblemId, _StepsByGroup]:
    """Partition the rows of `steps` by problem, then by group."""
    problems: dict[ProblemId, _StepsByGroup] = defaultdict(
        lambda: defaultdict(lambda: StepRows([], [], [], []))
    )
    for field, rows in vars(steps).items():
        for row in rows:
            group = problems[row["benchmark"], row["problem"]][tuple(row[column] for column in GROUP_COLUMNS)]
            getattr(group, field).append(row)
    return problems


def _find_max_text_length(groups: _StepsByGroup) -> int:
    rows = (row for steps in groups.values() for row in (*steps.answers, *steps.calls))
    return max(len(row[column] or "") for row in rows for column in ("text", "thinking"))


def _build_key(*parts: str) -> str:
    """Return the key by which `static/source.js` finds a document."""
    return orjson.dumps(parts).decode()


def _compress_document(document: Row) -> str:
    return base64.b64encode(gzip.compress(orjson.dumps(document), compresslevel=6, mtime=0)).decode()


def _count_bytes(documents: dict[str, str]) -> int:
    """Estimate the size of `documents` in the page. A key counts twice, to allow for HTML escaping."""
    return sum(len(content) + 2 * len(key) + _ELEMENT_OVERHEAD_BYTES for key, content in documents.items())


def _shuffle_problems(results: Results, statuses: _Statuses) -> list[ProblemId]:
    """Return the problems in seeded random order, alternating benchmarks, with finished problems first."""
    shuffled = shuffle_with_seed(statuses, results.settings.seed)
    problems_by_benchmark = defaultdict(list)
    for problem in sorted(shuffled, key=lambda problem: not statuses[problem].is_finished):
        problems_by_benchmark[problem[0]].append(problem)
    rounds = zip_longest(*(problems_by_benchmark[name] for name in sorted(problems_by_benchmark)))
    return [problem for problem in chain.from_iterable(rounds) if problem]


def _limit_problems(problems: list[ProblemId], statuses: _Statuses, max_answers: int) -> list[ProblemId]:
    """Return the first `problems` up to `max_answers` and `MAX_SAMPLE_PROBLEMS`, but at least one."""
    totals = accumulate(statuses[problem].answer_count for problem in problems[:MAX_SAMPLE_PROBLEMS])
    return problems[: max(1, sum(total <= max_answers for total in totals))]


def _find_linked_problems(results: Results) -> set[ProblemId]:
    """Return the problems that only a mix solved, or only its primary model. The report links to them."""
    return {
        (row["benchmark"], problem_id)
        for row in results.get_rows("solved", kind="mix_vs_primary")
        for column in EXCLUSIVE_COLUMNS
        for problem_id in row.get(f"{column}_ids") or ()
    }


def _read_problem_statuses(results: Results) -> _Statuses:
    """Return the status of each problem that has analysed answers."""
    with results.scan_table("trajectories") as trajectories:
        totals = trajectories.group_by("benchmark", "problem").agg(pl.sum("answers"), pl.all("finished"))
        rows = totals.filter(pl.col("answers") > 0).collect(engine="streaming").iter_rows()
    return {(benchmark, problem): _ProblemStatus(*status) for benchmark, problem, *status in rows}
