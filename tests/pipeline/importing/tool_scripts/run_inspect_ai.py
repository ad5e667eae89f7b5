"""Run two inspect_ai tasks against the server at argv[1], and write its own totals to expected.json."""

import json
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, self_critique

samples = [Sample(input=f"What is {number} + 17?", target=str(number + 17)) for number in range(100, 160, 10)]
expected = {}
for method, solvers, log_format in (
    ("direct", [generate()], "json"),
    ("self_critique", [generate(), self_critique(), self_critique()], "eval"),
):
    (log,) = eval(
        Task(name="sums", dataset=samples, solver=solvers, scorer=includes(), epochs=3),
        model="openai-api/simulator/a",
        model_base_url=sys.argv[1],
        model_args={"api_key": "none"},
        log_dir="output",
        log_format=log_format,
        log_realtime=False,
        ctl_server=False,
        display="none",
    )
    (usage,) = log.stats.model_usage.values()
    expected[method] = {
        "accuracy": log.results.scores[0].metrics["accuracy"].value,
        "input_tokens": usage.total_tokens - usage.output_tokens,
        "output_tokens": usage.output_tokens,
    }
Path("expected.json").write_text(json.dumps(expected))
