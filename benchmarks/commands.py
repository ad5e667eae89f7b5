"""Time every command, through the command line, on a tiny run and on one of the paper's size."""

import argparse
import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import measure_command, print_table, write_problems
from tts_async.config import resources

JOB = """
include = ["{simulated}"]
[benchmarks.numbers]
path = "problems.jsonl"
sample = {problems}
"""
QUESTION = "What is the remainder when 23^717 is divided by 641?"
COMMANDS = {
    "--help": ["--help"],
    "init": ["init", "study"],
    "plan": ["plan"],
    "check": ["check"],
    "generate": ["generate", "--out", "run"],
    "status": ["status", "run"],
    "grade": ["grade", "run"],
    "analyze": ["analyze", "run"],
    "report": ["report", "run"],
    "run, with nothing left to do": ["run", "--out", "run"],
    "plan --pilot": ["plan", "--pilot", "run"],
    "show": ["show", "run"],
    "report --problem": ["report", "run", "--problem", "1"],
    "solve": ["solve", QUESTION],
}


def time_commands(directory: Path, problem_count: int) -> list[str]:
    write_problems(directory, problem_count)
    (directory / "job.toml").write_text(
        JOB.format(simulated=resources.JOBS_DIRECTORY / "simulated.toml", problems=problem_count)
    )
    cells = []
    for name, arguments in COMMANDS.items():
        measured = asyncio.run(
            measure_command([Path(sys.executable).with_name("tts-async"), *arguments], directory)
        )
        cells.append(f"{measured.seconds:.2f} s, {measured.peak_mb:,.0f} MB")
        print(f"{problem_count} problems, {name}: {cells[-1]}", file=sys.stderr, flush=True)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--problems", type=int, default=539, help="problems in the larger run; the paper has 539"
    )
    sizes = (1, parser.parse_args().problems)
    columns = []
    for problems in sizes:
        with TemporaryDirectory() as temporary_directory:
            columns.append(time_commands(Path(temporary_directory), problems))
    header = ["Command", *(f"{problems} × 16 groups" for problems in sizes)]
    caption = "The paper's grid on the simulator: seconds, and the peak memory of the largest process"
    print_table(caption, header, zip(COMMANDS, *columns, strict=True))


if __name__ == "__main__":
    main()
