"""`tts-async grade` compared with calling Math-Verify on every reply, and the judge calls that grading saves.

The replies are synthetic. Their repetition is real: each problem copies the pattern of equal, correct and
missing final answers from one problem of tests/cases/small_model_trajectories.jsonl, with new values.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import orjson
import polars as pl
from math_verify import parse, verify

from benchmarks.harness import Measurement, measure_command, print_table
from tests.runs import make_run
from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import extract_final_answer
from tts_async.graders.layout import normalize_layout
from tts_async.simulator.text_generation import generate_filler
from tts_async.store.run import Run

TRAJECTORIES = Path(__file__).parents[1] / "tests/cases/small_model_trajectories.jsonl"
REPLY_CHARS = 1500
# Four problems in seven have integer answers, about as in IMO-AnswerBench (227 of 400).
ANSWER_FORMS = ("N", r"\frac{N}{7}", "N", r"N\sqrt{3}", "N", "x^2 + Nx", "N")

Pattern = list[int | None]  # 0 is the gold answer, equal numbers are equal answers, and None is no answer.
Replies = dict[Problem, list[str]]


def read_real_patterns() -> list[Pattern]:
    patterns: dict[str, Pattern] = defaultdict(list)
    numbers: dict[str, dict[str, int]] = {}
    for row in map(orjson.loads, TRAJECTORIES.read_bytes().splitlines()):
        final_numbers = numbers.setdefault(row["problem"], {row["gold"]: 0})
        final = extract_final_answer(row["text"])
        patterns[row["problem"]].append(
            final_numbers.setdefault(normalize_layout(final), len(final_numbers)) if final else None
        )
    return list(patterns.values())


def make_replies(patterns: list[Pattern], answers: int) -> Replies:
    rng, replies = Random(0), {}
    fillers = [generate_filler(REPLY_CHARS, rng) for _ in range(100)]
    for number, pattern, form in zip(count(1), cycle(patterns), cycle(ANSWER_FORMS)):
        if answers <= 0:
            break
        finals = [None if k is None else form.replace("N", str(100 * number + k)) for k in pattern]
        problem = Problem("made", str(number), f"Problem {number}", form.replace("N", str(100 * number)))
        replies[problem] = [
            f"Attempt {step}. {rng.choice(fillers)}"
            + (f"\nSo we get $\\boxed{{{final}}}$." if final else " But")
            for step, final in enumerate(finals[:answers])
        ]
        answers -= len(pattern)
    return replies


def build_run(directory: Path, replies: Replies, **benchmark: str) -> Run:
    def iter_answers() -> Iterator[dict[str, object]]:
        for problem, texts in replies.items():
            for step, text in enumerate(texts, 1):
                finish_reason = "stop" if text.endswith(".") else "length"
                yield {"problem": problem.id, "step": step, "text": text, "finish_reason": finish_reason}

    tables = {
        "endpoints": {"simulated": {"serve": "simulator"}},
        "models": {
            name: {"endpoint": "simulated", "name": name, "max_tokens": 256} for name in ("m", "judge")
        },
        "benchmarks": {"made": {"path": "made.jsonl", **benchmark}},
        "experiments": [
            {"benchmark": "made", "method": "self_refine", "model": "m", "seeds": 1, "states": 72}
        ],
    }
    job = Job.model_validate({"name": "grading", **tables})
    return make_run(directory, job=job, problems=list(replies), answers=list(iter_answers()))


def time_grade_command(run: Run) -> Measurement:
    command = [Path(sys.executable).with_name("tts-async"), "grade", run.directory]
    return asyncio.run(measure_command(command, run.directory.parent))


def time_math_verify(replies: Replies, sample: int) -> tuple[float, dict[str, list[bool]]]:
    """Return seconds per reply and the verdicts for about `sample` replies. Each gold is parsed once."""
    verify(parse("$x+1$"), parse("$x+2$"))  # Its start-up is not counted.
    verdicts: dict[str, list[bool]] = {}
    started, reply_count = time.process_time(), 0
    for problem, texts in replies.items():
        gold = parse(f"${problem.gold}$")
        verdicts[problem.id] = [verify(gold, parse(text)) for text in texts]
        if (reply_count := reply_count + len(texts)) >= sample:
            break
    return (time.process_time() - started) / reply_count, verdicts


def compare_graders(name: str, replies: Replies, sample: int, directory: Path) -> list[object]:
    run = build_run(directory, replies)
    first, repeated = time_grade_command(run), time_grade_command(run)
    seconds_per_reply, expected = time_math_verify(replies, sample)
    graded = run.answers().select("problem", "step", "final", "correct").sort("step").collect()
    actual_by_problem = dict(graded.group_by("problem").agg("correct").iter_rows())
    pairs = [
        pair
        for problem in expected
        for pair in zip(expected[problem], actual_by_problem[problem], strict=True)
    ]
    agreement_count = sum(reference == actual for reference, actual in pairs)
    ratio = seconds_per_reply * len(graded) / first.seconds
    return [
        name,
        f"{graded.drop_nulls('final').n_unique(['problem', 'final']):,}",
        f"{first.seconds:.1f} ({first.cpu_seconds:.1f})",
        f"{repeated.seconds:.1f}",
        f"{seconds_per_reply * len(graded):.0f}",
        f"{ratio:.1f}×",
        f"{agreement_count:,} of {len(pairs):,}",
    ]


def compare_revisions(revision: str, answer_count: int, directory: Path) -> list[list[object]]:
    """Return a row each for `grade` at the Git `revision` and in the working tree, on copies of one run."""
    repository, baseline = Path(__file__).parents[1], directory / "baseline"
    archive = directory / "baseline.tar"
    subprocess.run(["git", "archive", "--output", archive, revision], cwd=repository, check=True)
    shutil.unpack_archive(archive, baseline)
    subprocess.run([sys.executable, "-m", "compileall", "-q", baseline / "tts_async"], check=True)
    # The baseline writes the run, because only the later revision can read the other's manifest.
    ungraded = directory / "ungraded"
    script = (
        "from benchmarks.grading import Path, build_run, make_replies, read_real_patterns\n"
        f"build_run(Path({str(ungraded)!r}), make_replies(read_real_patterns(), {answer_count}))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=baseline, check=True)
    rows: list[list[object]] = []
    for index, (name, source) in enumerate(((revision, baseline), ("Working tree", repository))):
        run_directory = shutil.copytree(ungraded, directory / f"run-{index}")
        command = [Path(sys.executable).with_name("tts-async"), "grade", run_directory]
        environment = os.environ | {"PYTHONPATH": str(source)}
        measurement = asyncio.run(measure_command(command, directory, environment))
        outcomes = Run(run_directory).open_table("grades").read()["outcome"]
        counts = (f"{(outcomes == outcome).sum():,}" for outcome in ("correct", "wrong"))
        rows.append([name, f"{measurement.seconds:.1f} ({measurement.cpu_seconds:.1f})", *counts])
    return rows


def count_judge_calls(replies: Replies, judge_sees: str, directory: Path) -> list[object]:
    run = build_run(directory, replies, grader="judge", judge="judge", judge_sees=judge_sees)
    time_grade_command(run)
    calls, tokens = run.calls().select(pl.len(), pl.col("input_tokens").sum()).collect().row(0)
    return [
        judge_sees,
        f"{calls:,}",
        f"{1 - calls / len(run.open_table('grades').read()):.1%}",
        f"{tokens:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=100_000)
    parser.add_argument("--sample", type=int, default=6048, help="replies that Math-Verify is timed on")
    parser.add_argument("--baseline", metavar="REVISION", help="only compare `grade` with this Git revision")
    options = parser.parse_args()
    if options.baseline:
        with TemporaryDirectory() as temporary_directory:
            print_table(
                f"Grading the same {options.answers:,} synthetic replies, with real repetition.",
                ["Source", "grade, s (CPU s)", "Correct", "Incorrect"],
                compare_revisions(options.baseline, options.answers, Path(temporary_directory)),
            )
        return
    repeating = make_replies(read_real_patterns(), options.answers)
    distinct = make_replies([list(range(72))], options.answers)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print_table(
            f"Grading {options.answers:,} synthetic replies of {REPLY_CHARS:,} characters. Math-Verify runs "
            "on one core, and its time is scaled up from the replies whose verdicts are compared.",
            [
                "Final answers",
                "Distinct",
                "grade, s (CPU s)",
                "Rerun, s",
                "Math-Verify, s",
                "Faster",
                "Same verdict",
            ],
            [
                compare_graders("Real repetition", repeating, options.sample, directory / "repeating"),
                compare_graders("All distinct", distinct, options.sample, directory / "distinct"),
            ],
        )
        print_table(
            "Calls to a simulated judge, on the replies with real repetition.",
            ["judge_sees", "Calls", "Saved", "Input tokens"],
            [
                count_judge_calls(repeating, judge_sees, directory / judge_sees)
                for judge_sees in ("whole_reply", "final_answer")
            ],
        )


if __name__ == "__main__":
    main()
