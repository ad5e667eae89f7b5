"""The `samples_*.jsonl` files that lm-eval writes with `--log_samples`. Each repeat is a seed."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tts_async.datasets.cells import cell_to_text, parse_literal
from tts_async.datasets.file_readers import Row
from tts_async.pipeline.importing.importers.importer import (
    ImportNotes,
    SeedAllocator,
    has_json_keys,
    iter_json_lines,
    read_json_document,
    translate_format_errors,
)

type _Record = dict[str, Any]

_FILENAME = re.compile(r"samples_(?P<task>.+)_(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl")
# The metrics whose value for one document is a verdict.
_VERDICT_METRICS = {"exact_match", "acc", "em", "math_verify", "prompt_level_strict_acc"}
_SETTING_KEYS = ("generation_kwargs", "num_fewshot", "doc_to_text", "description")


class LmEvalImporter:
    name = "lm-eval"

    def recognizes_path(self, path: Path) -> bool:
        return has_json_keys(path, "doc_id", "doc") and (
            bool(_FILENAME.fullmatch(path.name)) or has_json_keys(path, "filtered_resps")
        )

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        seeds, questions = SeedAllocator(notes), dict[tuple[str, str], str]()
        notes.add_sentence("lm-eval records no token counts, so tokens and cost are unknown.")
        for path in paths:
            with translate_format_errors(path, self.name):
                task, model, config = _read_settings(path)
                setting = seeds.name_setting(path, model, task, [config.get(key) for key in _SETTING_KEYS])
                experiment = {
                    "benchmark": task,
                    "method": "direct",
                    "model": setting,
                    "drawn": model,
                    "step": 1,
                }
                for location, sample, grades_first in _select_samples(path, config, notes):
                    problem, responses = str(sample["doc_id"]), sample["resps"][0]
                    # The few-shot examples in a prompt can differ between files.
                    question = questions.setdefault((task, problem), _get_question(sample))
                    metric = next(iter(sample.get("metrics", ())), "")
                    gold = sample["target"] if metric in ("exact_match", "em", "math_verify") else None
                    is_graded = grades_first or len(responses) == 1
                    if len(responses) > 1:
                        notes.add_sentence(
                            "lm-eval scores at most the first repeat of a document. The others are "
                            + ("graded against its target." if gold else "not graded.")
                        )
                    for index, text in enumerate(responses):
                        cells = experiment | {
                            "problem": problem,
                            "question": question,
                            "gold": gold,
                            "text": text,
                        }
                        cells["seed"] = seeds.allocate_seed(task, setting, problem)
                        if is_graded and not index:
                            cells |= _convert_metrics(sample, notes)
                        yield location, cells


def _read_settings(path: Path) -> tuple[str, str, _Record]:
    """Return the task, model and task configuration of `path`, from its name and the results beside it."""
    if not (match := _FILENAME.fullmatch(path.name)):
        return path.stem, "unknown", {}
    for results_path in path.parent.glob(f"*_{match['date']}.json"):
        with results_path.open("rb") as file:
            results = read_json_document(file)
        return match["task"], results.get("model_name") or "unknown", results["configs"][match["task"]]
    return match["task"], "unknown", {}


def _select_samples(path: Path, config: _Record, notes: ImportNotes) -> Iterator[tuple[str, _Record, bool]]:
    """Yield each document's location and sample, and whether its metrics are those of its first response.

    A document has one line per filter. The first filter that neither votes nor keeps several is preferred.
    """
    single_response_filters = [
        pipeline["name"]
        for pipeline in config.get("filter_list") or ()
        if (functions := [step["function"] for step in pipeline["filter"]])[-1:] == ["take_first"]
        and not {"majority_vote", "custom"} & set(functions)
    ]
    if config and not config.get("filter_list"):
        single_response_filters = ["none"]
    selected_filter = next(iter(single_response_filters), None)
    for location, sample in iter_json_lines(path, LmEvalImporter.name):
        selected_filter = selected_filter or sample.get("filter", "none")
        if sample.get("filter", "none") != selected_filter:
            notes.count_omitted(
                "score",
                f"they are from the filter {sample['filter']!r}, and only {selected_filter!r} is read",
            )
        elif len(sample["resps"]) != 1 or not all(isinstance(text, str) for text in sample["resps"][0]):
            notes.count_omitted("document", "lm-eval scored log-likelihoods and generated no text")
        else:
            yield location, sample, bool(single_response_filters)


def _get_question(sample: _Record) -> str:
    """Return the prompt of `sample`, or its last message if it is a chat."""
    prompt = sample["arguments"]["gen_args_0"]["arg_0"]
    chat = parse_literal(prompt[0] if isinstance(prompt, list) else prompt)
    is_chat = isinstance(chat, list) and chat and isinstance(chat[-1], dict) and "content" in chat[-1]
    return cell_to_text(chat[-1]["content"] if is_chat else chat)


def _convert_metrics(sample: _Record, notes: ImportNotes) -> _Record:
    """Return the `correct` or `score` field for the first metric of `sample`."""
    metric, *other_metrics = sample.get("metrics") or [""]
    for name in other_metrics:
        notes.count_omitted("score", f"they are from the metric {name}, and only the first metric is read")
    if not isinstance(value := sample.get(metric), int | float):
        notes.count_omitted("score", "the metric has no number for a single document")
        return {}
    return {"correct": bool(value)} if metric in _VERDICT_METRICS and value in (0, 1) else {"score": value}
