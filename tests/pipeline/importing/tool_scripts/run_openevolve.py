"""Run OpenEvolve against the server at argv[1], and write its best score and tokens to expected.json."""

import asyncio
import json
import re
import sys
from pathlib import Path

from openevolve import OpenEvolve
from openevolve.config import Config

# It scores the text of a program, so nothing that the simulator writes is executed.
EVALUATOR = """
import pathlib, zlib
def evaluate(path):
    text = pathlib.Path(path).read_bytes()
    return {"combined_score": 0.0 if text == b"pass" else zlib.crc32(text) / 2**32}
"""

if __name__ == "__main__":
    Path("initial.py").write_text("pass")
    Path("evaluator.py").write_text(EVALUATOR)
    models = [{"name": "a", "weight": 0.75}, {"name": "b", "weight": 0.25}]
    config = {
        "checkpoint_interval": 10,
        "diff_based_evolution": False,
        "llm": {"api_base": sys.argv[1], "api_key": "none", "models": models},
        "database": {"num_islands": 2, "population_size": 12, "archive_size": 5, "migration_interval": 4},
        "evaluator": {"cascade_evaluation": False, "parallel_evaluations": 1},
        "evolution_trace": {"enabled": True, "include_code": True, "include_failures": True},
    }
    controller = OpenEvolve("initial.py", "evaluator.py", Config.from_dict(config), output_dir="output")
    best = asyncio.run(controller.run(iterations=40))
    (log,) = Path("output/logs").iterdir()
    totals = re.search(
        r"Total LLM Token Usage \((\d+) calls.*prompt_tokens=(\d+), completion_tokens=(\d+)", log.read_text()
    )
    expected = dict(zip(("calls", "input_tokens", "output_tokens"), map(int, totals.groups()), strict=True))
    Path("expected.json").write_text(json.dumps(expected | {"best_score": best.metrics["combined_score"]}))
