"""inspect_ai's logs, in its `.eval` and `.json` formats. Each epoch is a seed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from tts_async.datasets.file_readers import Row
from tts_async.pipeline.importing.importers.importer import (
    ImportNotes,
    SeedAllocator,
    has_json_keys,
    read_json_document,
    translate_format_errors,
)

type _Record = dict[str, Any]

# A plan of only these solvers makes one request, so its epochs are independent samples.
_SINGLE_REQUEST_SOLVERS = {
    *("generate", "multiple_choice", "chain_of_thought"),
    *("prompt_template", "system_message", "user_message"),
}
# For these scorers the target is the correct answer. For others it can be a rubric or test code.
_GOLD_SCORERS = {"match", "exact", "includes", "pattern", "answer", "choice", "math"}
# These leave the distribution of the answers unchanged, so logs that differ only in them are pooled.
_IGNORED_SETTINGS = ("seed", "max_connections", "max_retries", "timeout")
_ATTACHMENT_PREFIX = "attachment://"
_VERDICTS = {"c": True, "yes": True, "true": True, "i": False, "n": False, "no": False, "false": False}
_INPUT_TOKEN_KEYS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")
_FINISH_REASONS = {"model_length": "length", "unknown": None, "tool_calls": None}


class InspectImporter:
    name = "inspect_ai"

    def recognizes_path(self, path: Path) -> bool:
        return (path.suffix == ".eval" and path.is_file()) or has_json_keys(
            path, "version", "eval", "task_id"
        )

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        seeds, sample_ids = SeedAllocator(notes), set()
        for path in paths:
            with translate_format_errors(path, self.name):
                records = _iter_records(path)
                experiment = _describe_experiment(next(records), path, seeds)
                for sample in records:
                    if sample.get("error"):
                        notes.count_omitted("sample", "inspect_ai recorded an error")
                    elif sample.get("uuid") and sample["uuid"] in sample_ids:
                        notes.count_omitted("duplicate sample", "a retry's log repeats the finished samples")
                    else:
                        sample_ids.add(sample.get("uuid"))
                        seed = seeds.allocate_seed(*experiment.values(), sample["id"])
                        location = f"{path}, sample {sample['id']} in epoch {sample['epoch']}"
                        for cells in _convert_sample(sample, experiment["method"] == "direct", notes):
                            yield location, experiment | {"seed": seed} | cells


def _iter_records(path: Path) -> Iterator[_Record]:
    """Yield the header of the log `path`, and then its samples in order of epoch."""
    if path.suffix != ".eval":
        with path.open("rb") as file:
            yield (log := read_json_document(file))
        yield from sorted(log.get("samples") or (), key=lambda sample: sample["epoch"])
        return
    with ZipFile(path) as archive:
        names = dict.fromkeys(archive.namelist())  # A rewritten sample has several entries.
        sample_names = sorted(
            (name for name in names if name.startswith("samples/") and name.endswith(".json")),
            key=lambda name: int(name.removesuffix(".json").rpartition("_")[2]),
        )
        for name in ("header.json" if "header.json" in names else "_journal/start.json", *sample_names):
            with archive.open(name) as file:
                yield read_json_document(file)


def _describe_experiment(header: _Record, path: Path, seeds: SeedAllocator) -> dict[str, str]:
    """Return the `benchmark`, `method`, `model` and `drawn` fields of the log with `header`."""
    spec, plan = header["eval"], header.get("plan") or {}
    solvers = [step["solver"].rpartition("/")[2] for step in plan.get("steps", ())]
    other_solvers = [solver for solver in solvers if solver not in _SINGLE_REQUEST_SOLVERS]
    if solvers.count("generate") > 1:
        other_solvers.append("generate")
    method = "+".join(dict.fromkeys(other_solvers)) or "direct"
    config = (spec.get("model_generate_config") or {}) | (plan.get("config") or {})
    for key in _IGNORED_SETTINGS:
        config.pop(key, None)
    settings = spec.get("task_args"), plan.get("steps"), config
    model = seeds.name_setting(path, spec["model"], (spec["task"], method), settings)
    return {"benchmark": spec["task"], "method": method, "model": model, "drawn": spec["model"]}


def _convert_sample(sample: _Record, is_single_request: bool, notes: ImportNotes) -> Iterator[_Record]:
    """Yield the fields of each answer of `sample`. Its score belongs to the last answer."""
    attachments, scores = sample.get("attachments") or {}, sample.get("scores") or {}
    scorer, *other_scorers = scores or [""]
    for name in other_scorers:
        notes.count_omitted("score", f"they are from the scorer {name}, and only the first scorer is read")
    prompt, target = sample["input"], sample.get("target")
    has_gold = scorer.rpartition("/")[2] in _GOLD_SCORERS and (
        isinstance(target, str) or len(target or ()) == 1
    )
    problem = {
        "problem": str(sample["id"]),
        "question": _get_text(prompt if isinstance(prompt, str) else prompt[-1]["content"], attachments),
        "gold": target if has_gold else None,
    }
    answers = _find_answers(sample, is_single_request, notes)
    for step, (output, usages) in enumerate(answers, 1):
        choice = (output.get("choices") or [{}])[0]
        cells = problem | _sum_usages(usages)
        cells |= {
            "step": step,
            "text": _get_text(choice.get("message", {}).get("content", ""), attachments),
            "finish_reason": _FINISH_REASONS.get(choice.get("stop_reason", ""), choice.get("stop_reason")),
        }
        if step == len(answers) and scorer:
            cells |= _convert_score(scores[scorer]["value"], notes)
        yield cells


def _get_text(content: str | list[_Record], attachments: dict[str, str]) -> str:
    """Return the text of a message's `content`. A long text is stored as a link to one of `attachments`."""
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]
    return "\n".join(
        attachments.get(text.removeprefix(_ATTACHMENT_PREFIX), text)
        if text.startswith(_ATTACHMENT_PREFIX)
        else text
        for text in texts
    )


def _find_answers(
    sample: _Record, is_single_request: bool, notes: ImportNotes
) -> list[tuple[_Record, list[_Record | None]]]:
    """Return the model output of each answer of `sample`, with the usage of the requests that led to it.

    An answer is a response without tool calls that is in the conversation, which excludes critiques.
    """
    message_ids = {message.get("id") for message in sample["messages"] if not message.get("tool_calls")}
    outputs = [event["output"] for event in sample.get("events", ()) if event["event"] == "model"]
    final_output = sample.get("output") or {}

    def get_message_id(output: _Record) -> str | None:
        return output["choices"][0]["message"].get("id") if output.get("choices") else None

    final_id = get_message_id(final_output)
    answers: list[tuple[_Record, list[_Record | None]]] = []
    usages: list[_Record | None] = []
    for index, output in enumerate(outputs):
        if not (message_id := get_message_id(output)):
            continue  # A failed request has no usage.
        usages.append(output.get("usage"))
        if message_id == final_id:
            notes.count_omitted(
                "request", "they followed the last answer, as a scorer's do", len(outputs) - index - 1
            )
            return [*answers, (final_output, usages)]
        if message_id in message_ids and not is_single_request:
            answers.append((output, usages))
            usages = []
    # The events are missing, or a solver constructed the output.
    return [(final_output, list((sample.get("model_usage") or {}).values()))]


def _sum_usages(usages: list[_Record | None]) -> _Record:
    """Return the token and cost fields for `usages`, omitting those that a request lacks."""
    known = [usage for usage in usages if usage]
    if not known or len(known) < len(usages):
        return {}
    costs = [usage.get("total_cost") for usage in known]
    return {
        "input_tokens": sum(usage.get(key) or 0 for usage in known for key in _INPUT_TOKEN_KEYS),
        "output_tokens": sum(usage["output_tokens"] for usage in known),
        "cost": None if None in costs else sum(filter(None, costs)),
    }


def _convert_score(value: Any, notes: ImportNotes) -> _Record:
    """Return the `correct` and `score` fields for a scorer's `value`."""
    if (verdict := _VERDICTS.get(str(value).lower())) is not None:
        return {"correct": verdict}
    if value == "P":
        return {"correct": False, "score": 0.5}
    with suppress(ValueError, TypeError):
        if isfinite(float(value)):
            return {"score": float(value)}
    notes.count_omitted("score", "the value is not a verdict or a finite number")
    return {}
