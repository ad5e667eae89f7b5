"""Compare the code grader with the published verdicts in ../shared/data/code."""

import argparse
import asyncio
import gzip
import json
import random
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.harness import format_verdict, print_table
from benchmarks.source_trees import REPOSITORY
from tts_async.datasets.code import read_code_problems
from tts_async.datasets.problem import Problem
from tts_async.pipeline.grading.process_pool import GraderTask, TaskResult, open_pool, run_tasks

DATA_DIRECTORY = REPOSITORY.parent / "shared/data/code"
# The StarCoder2 verdicts belong to these versions of the benchmarks.
EVALPLUS_FILES = {"humaneval": "HumanEvalPlus-v0.1.9.jsonl.gz", "mbpp": "MbppPlus-v0.1.0.jsonl.gz"}


class LabelledProgram(NamedTuple):
    problem: Problem
    source: str
    passes: bool


def read_problems(path: Path) -> dict[str, Problem]:
    return {problem.id: problem for problem in read_code_problems("code", path)}


def iter_evalplus_programs(name: str) -> Iterator[LabelledProgram]:
    problems = read_problems(DATA_DIRECTORY / EVALPLUS_FILES[name])
    results = DATA_DIRECTORY / f"evalplus-starcoder2-15b-instruct-v0.1-{name}_eval_results.json"
    for task, (sample,) in json.loads(results.read_text())["eval"].items():
        passes = sample["base_status"] == sample["plus_status"] == "pass"
        yield LabelledProgram(problems[task], sample["solution"], passes)


def iter_own_solutions(name: str) -> Iterator[LabelledProgram]:
    """Yield the solutions in the benchmark file `name`, which must all pass."""
    with gzip.open(path := DATA_DIRECTORY / name) as file:
        solutions = [json.loads(line)["canonical_solution"] for line in file]
    for problem, solution in zip(read_code_problems("code", path), solutions, strict=True):
        yield LabelledProgram(problem, solution, True)


def iter_livecodebench_programs() -> Iterator[LabelledProgram]:
    """Yield the submissions whose verdict the public tests can confirm: passes, and their own failures."""
    tests = pl.read_parquet(DATA_DIRECTORY / "livecodebench_public_tests.parquet")
    rows = [
        {
            "question_id": row["question_id"],
            "question_content": "Not published here.",
            "public_test_cases": json.dumps(
                [{"input": a, "output": b} for a, b in zip(row["inputs"], row["outputs"], strict=True)]
            ),
            "private_test_cases": "",
            "metadata": json.dumps({"func_name": row["entry_point"]} if row["is_function"] else {}),
        }
        for row in tests.iter_rows(named=True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "test.json")).write_text(json.dumps(rows))
        problems = read_problems(path)
    submissions = pl.read_parquet(DATA_DIRECTORY / "livecodebench_labelled.parquet").sort("question_id")
    for row in submissions.filter(pl.col("passed") | pl.col("failed_on_public_test")).iter_rows(named=True):
        yield LabelledProgram(problems[row["question_id"]], row["code"], row["passed"])


def sample_programs(programs: Iterable[LabelledProgram], size: int | None) -> list[LabelledProgram]:
    """Return a seeded sample of at most `size` of `programs`, in their order."""
    programs = list(programs)
    indexes = random.Random(0).sample(range(len(programs)), min(size or len(programs), len(programs)))
    return [programs[index] for index in sorted(indexes)]


def grade_programs(programs: list[LabelledProgram]) -> list[tuple[bool | None, str]]:
    """Return the verdict and feedback of the grading workers for each program. An error has no verdict."""
    tasks = [GraderTask("code", "is_correct", source, problem) for problem, source, _ in programs]

    async def run_in_pool() -> list[TaskResult]:
        async with open_pool() as pool:
            return await run_tasks(pool, tasks)

    return [
        (score.passed, score.feedback) if score else (None, str(detail))
        for _, detail, score in asyncio.run(run_in_pool())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="the most programs from each source")
    parser.add_argument("--source", nargs="*")
    arguments = parser.parse_args()
    if not DATA_DIRECTORY.is_dir():
        print(f"Skipped: {DATA_DIRECTORY} is missing.")
        return
    sources = {
        "HumanEval": iter_own_solutions("HumanEval.jsonl.gz"),
        "MBPP+0.2.0": iter_own_solutions("MbppPlus.jsonl.gz"),
        "HumanEval+": iter_evalplus_programs("humaneval"),
        "MBPP+": iter_evalplus_programs("mbpp"),
        "LiveCodeBench": iter_livecodebench_programs(),
    }
    counts = {}
    for name in arguments.source or sources:
        programs, agreement_count = sample_programs(sources[name], arguments.sample), 0
        for (problem, _, label), (verdict, feedback) in zip(programs, grade_programs(programs), strict=True):
            agreement_count += verdict == label
            if verdict != label:
                print(f"{problem.id}: published {label}, ours {verdict}. {feedback[-250:]!r}", flush=True)
        counts[name] = (len(programs), agreement_count)
    total, reproduced = counts["All"] = tuple(map(sum, zip(*counts.values(), strict=True)))
    rows = [[name, *row, f"{row[1] / row[0]:.1%}"] for name, row in counts.items()]
    print_table("Published verdicts", ["Source", "Programs", "Reproduced", "Share"], rows)
    print(f"\n{format_verdict('At least 99% of all', reproduced >= 0.99 * total)}")


if __name__ == "__main__":
    main()
