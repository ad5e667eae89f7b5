"""Run an lm-eval task with repeats against the server at argv[1], and write its scores to expected.json."""

import json
import sys
from functools import partialmethod
from pathlib import Path

from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager

# By default, lm-eval parses the 14,000 YAML files of its built-in tasks at each start.
TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)

documents = [
    {"question": f"What is {number} + 17?", "answer": str(number + 17)} for number in range(100, 124)
]
Path("sums.json").write_text(json.dumps(documents))
extract = {"function": "regex", "regex_pattern": r"(\d+)\D*$", "group_select": -1}
task = {
    "task": "sums",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "sums.json"}},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",
    "doc_to_target": "answer",
    "repeats": 3,
    "generation_kwargs": {"until": [], "do_sample": True, "temperature": 1.0, "max_gen_toks": 2000},
    "metric_list": [{"metric": "exact_match"}],
    "filter_list": [
        {"name": "vote", "filter": [extract, {"function": "majority_vote"}, {"function": "take_first"}]},
        {"name": "first", "filter": [extract, {"function": "take_first"}]},
    ],
}
Path("sums.yaml").write_text(json.dumps(task))
sys.argv[1:] = [
    *(
        "--model",
        "local-chat-completions",
        "--model_args",
        f"model=a,base_url={sys.argv[1]}/chat/completions",
    ),
    *("--tasks", "sums.yaml", "--apply_chat_template", "--log_samples", "--output_path", "output"),
]
cli_evaluate()
(results,) = Path("output").rglob("results_*.json")
Path("expected.json").write_text(json.dumps(json.loads(results.read_text())["results"]["sums"]))
