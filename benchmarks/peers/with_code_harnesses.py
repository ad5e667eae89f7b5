"""Grade programs with human-eval or evalplus, and print the seconds taken and the number that passed.

Neither isolates a program, so they are given only the benchmark's own solutions.
"""

import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

multiprocessing.set_start_method("fork", force=True)  # Both were written for it, and it is their fastest.
harness, suite, path = sys.argv[1:]
samples = json.loads(Path(path).read_text())
problems = {problem["task_id"]: problem for problem, _ in samples}

if harness == "human-eval":
    from human_eval.execution import check_correctness

    def grade_sample(index):
        return check_correctness(*samples[index], 10.0)["passed"]

    executor = ThreadPoolExecutor(os.process_cpu_count())
else:
    from evalplus.evaluate import check_correctness
    from evalplus.gen.util import trusted_exec

    # evalplus keeps these on disk between runs, so computing them is not timed.
    expected = {task: {} for task in problems}
    for task, problem in problems.items():
        for part in ("base",) if suite == "short" else ("base", "plus"):
            reference = problem["prompt"] + problem["canonical_solution"]
            expected[task][part], expected[task][f"{part}_time"] = trusted_exec(
                reference, problem[f"{part}_input"], problem["entry_point"], record_time=True
            )

    def grade_sample(index):
        problem, body = samples[index]
        arguments = (problem, problem["prompt"] + body, expected[problem["task_id"]], suite == "short", True)
        result = check_correctness("humaneval", index, *arguments)
        return all(result[part][0] == "pass" for part in ("base", "plus") if part in result)

    executor = ProcessPoolExecutor(os.process_cpu_count())

with executor:
    start_time = time.perf_counter()
    passed_count = sum(executor.map(grade_sample, range(len(samples))))
    print(time.perf_counter() - start_time, passed_count)
