"""Small analysed runs of programs: imported trees, and a fork."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import orjson

from tests.pipeline.report.sample_runs import MARKUP
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.pipeline.runner import run_offline
from tts_async.store.run import Run

# The parent, score and model of each answer of a tree, in the order of generation.
TREE = [
    (None, 1.0, "family-flash"),
    (0, 2.0, "family-flash"),
    (0, 0.5, "family-pro"),
    (2, 3.0, "family-flash"),
    (1, None, "family-flash"),
    (3, 2.5, "family-pro"),
    (3, 1.5, "family-flash"),
    (1, 0.25, "family-pro"),
]


def format_program(value):
    return f"```python\ndef solve():\n    return {value}\n```"


def _run_in_thread(coroutine):
    """Run `coroutine` in a new thread, because Playwright keeps an event loop running in the test's."""
    with ThreadPoolExecutor() as executor:
        return executor.submit(asyncio.run, coroutine).result()


def make_tree_run(directory):
    """Return a run with two seeds of `TREE` as the method "tree", and its answers as one chain."""
    rows = [
        {
            "problem": MARKUP,
            "method": method,
            "seed": seed,
            "id": f"<b>{index}",
            "step": index,
            "score": score,
        }
        | {"parent_id": None if parent is None else f"<b>{parent if method == 'tree' else index - 1}"}
        | {"drawn": model, "text": format_program(index)}
        for method, seed in (("tree", 0), ("tree", 1), ("chain", 0))
        for index, (parent, score, model) in enumerate(TREE)
    ]
    (path := directory / "trees.jsonl").write_bytes(b"\n".join(map(orjson.dumps, rows)))
    import_trajectories(path, directory / "run", analysis={"group_by": "final_answer"})
    _run_in_thread(run_offline(directory / "run", "analyze"))
    return Run(directory / "run")


def make_fork_run(harness, grader_source=None):
    """Return a run in which model a is stuck on 6 problems, and b recovers all of them after state 3.

    `grader_source` defines a grader function named `score`. The final answer is 7 for a, and 1 for b.
    """
    harness.write_problems(6)
    arm = 'benchmarks = ["p"]\nmodels = ["b"]\nmethod = "self_refine"\nstates = 5'
    fork = 'fork = { source = "p/a", state = 3 }'
    experiments = f'method = "self_refine"\nstates = 5\n[[experiments]]\n{arm}\n{fork}'
    harness.write_job(experiment=experiments, analysis='group_by = "final_answer"')
    if grader_source:
        (harness.directory / "grade.py").write_text(grader_source)
        harness.edit_job("[benchmarks.p]", '[benchmarks.p]\ngrader = "grade.py:score"')
    replies = {
        model: f"{format_program(final)}\n\\boxed{{{final}}}"
        for model, final in (("model-a", 7), ("model-b", 1))
    }
    harness.server.script = lambda body: replies[body["model"]]
    return _run_in_thread(harness.run_job("analyze")).run
