"""Distinct programs graded per second, in the sandbox and by human-eval and evalplus, on all cores."""

import asyncio
import gzip
import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.code_labels import DATA_DIRECTORY
from benchmarks.harness import format_verdict, print_table
from benchmarks.peers.environments import Peer
from tts_async.datasets.code import read_code_problems
from tts_async.datasets.problem import Problem
from tts_async.pipeline.grading.process_pool import GraderTask, open_pool, run_tasks

PEERS = {
    "human-eval": Peer("human-eval", ("human-eval==1.0.3",)),
    # Its other requirements are model clients, which grading does not import.
    "evalplus": Peer(
        "evalplus",
        (
            "evalplus==0.3.1",
            "appdirs",
            "datasets",
            "fire",
            "multipledispatch",
            "numpy",
            "psutil",
            "rich",
            "tempdir",
            "termcolor",
            "tqdm",
            "tree-sitter",
            "tree-sitter-python",
            "wget",
        ),
        skip_dependencies=True,
    ),
}
PROBLEM_STEP = 6  # Every sixth problem.
PROGRAMS_PER_PROBLEM = 10


def read_rows(name: str) -> list[dict]:
    with gzip.open(DATA_DIRECTORY / name) as file:
        return list(map(json.loads, file))[::PROBLEM_STEP]


def list_programs(row: dict) -> list[str]:
    """Return distinct copies of the function body that solves `row`."""
    return [f"{row['canonical_solution']}\n# {index}\n" for index in range(PROGRAMS_PER_PROBLEM)]


async def measure_sandbox(name: str) -> tuple[float, int]:
    """Return the seconds that the grade stage's workers take, once started, and the number of passes."""
    problems: list[Problem] = list(read_code_problems("code", DATA_DIRECTORY / name))[::PROBLEM_STEP]
    tasks = [
        GraderTask("code", "is_correct", program, problem)
        for problem, row in zip(problems, read_rows(name), strict=True)
        for program in list_programs(row)
    ]
    async with open_pool() as pool:
        await run_tasks(pool, [tasks[0]] * 16)
        start_time = time.perf_counter()
        results = await run_tasks(pool, tasks)
        return time.perf_counter() - start_time, sum(bool(r.score and r.score.passed) for r in results)


def measure_peer(peer: Peer, suite: str, name: str) -> tuple[float, int]:
    samples = [(row, program) for row in read_rows(name) for program in list_programs(row)]
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "samples.json")).write_text(json.dumps(samples))
        script = Path(__file__).parent / "peers/with_code_harnesses.py"
        command = [peer.install(), script, peer.name, suite, path]
        output = subprocess.check_output(command, cwd=directory, env=peer.build_environment(Path(directory)))
    seconds, passed_count = output.split()[-2:]
    return float(seconds), int(passed_count)


def main() -> None:
    if not DATA_DIRECTORY.is_dir():
        print(f"Skipped: {DATA_DIRECTORY} is missing.")
        return
    plain, plus = "HumanEval.jsonl.gz", "HumanEvalPlus.jsonl.gz"
    program_count = len(read_rows(plain)) * PROGRAMS_PER_PROBLEM
    for suite, name, peer_files, target in (
        ("short", plain, {"human-eval": plain, "evalplus": plus}, 2),
        ("long", plus, {"evalplus": plus}, 1),
    ):
        peers = {
            PEERS[peer].label: measure_peer(PEERS[peer], suite, file) for peer, file in peer_files.items()
        }
        own = asyncio.run(measure_sandbox(name))
        rows = [
            [label, f"{program_count / seconds:.1f}", f"{passed_count} of {program_count}"]
            for label, (seconds, passed_count) in {"tts-async": own, **peers}.items()
        ]
        print_table(f"{name}, {suite} suites", ["Harness", "Programs per second", "Passed"], rows)
        ratio = min(seconds for seconds, _ in peers.values()) / own[0]
        verdict = format_verdict(f"At least {target}", ratio >= target)
        print(f"\nSpeed relative to the faster peer: {ratio:.2f}. {verdict}")


if __name__ == "__main__":
    main()
