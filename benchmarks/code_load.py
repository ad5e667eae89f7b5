"""Whether the code grader gives the same grades on an idle machine and with every core loaded."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.code_labels import (
    DATA_DIRECTORY,
    LabelledProgram,
    grade_programs,
    iter_evalplus_programs,
    iter_livecodebench_programs,
    sample_programs,
)
from benchmarks.harness import format_verdict, print_table
from tts_async.datasets.code_tests import CodeTests, Suite
from tts_async.datasets.problem import Problem

SAMPLE_SIZE = 40  # From each source.
BUSY_PROCESSES_PER_CORE = 3
TIGHT_LIMITS = {"cpu_seconds": 1, "wall_seconds": 1.5}


def iter_programs_near_limits() -> Iterator[LabelledProgram]:
    """Yield programs whose time is just inside or outside `TIGHT_LIMITS`, for both kinds of test."""
    statements = {
        "while time.process_time() < 0.8: pass": True,
        "while time.process_time() < 1.2: pass": False,
        "time.sleep(1)": True,
        "time.sleep(3)": False,
    }
    for suite in (Suite(script="assert f() == 1"), Suite(cases='[{"input": "", "output": "1"}]')):
        problem = Problem(
            "code", "limits", "", details=CodeTests([], [suite], limits=TIGHT_LIMITS).to_details()
        )
        for statement, label in statements.items():
            yield LabelledProgram(problem, f"import time\n{statement}\nprint(1)\ndef f(): return 1", label)


@contextmanager
def load_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(BUSY_PROCESSES_PER_CORE * (os.process_cpu_count() or 1)):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def main() -> None:
    if not DATA_DIRECTORY.is_dir():
        print(f"Skipped: {DATA_DIRECTORY} is missing.")
        return
    programs = [
        *iter_programs_near_limits(),
        *sample_programs(iter_evalplus_programs("humaneval"), SAMPLE_SIZE),
        *sample_programs(iter_livecodebench_programs(), SAMPLE_SIZE),
    ]
    rows, verdicts = [], []
    for name, condition in (("Idle", ExitStack()), ("Loaded", load_cores())):
        start_time = time.perf_counter()
        with condition:
            verdicts.append([verdict for verdict, _ in grade_programs(programs)])
        rows.append(
            [name, len(programs), verdicts[-1].count(True), f"{time.perf_counter() - start_time:.0f}"]
        )
    print_table("Grades under load", ["Machine", "Programs", "Passed", "Seconds"], rows)
    changed_ids = [program.problem.id for program, a, b in zip(programs, *verdicts, strict=True) if a != b]
    print(f"\nChanged grades: {', '.join(changed_ids) or 'none'}. {format_verdict('None', not changed_ids)}")


if __name__ == "__main__":
    main()
