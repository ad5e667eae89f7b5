"""OpenEvolve's checkpoint directories and evolution traces, in JSONL or JSON and optionally compressed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from tts_async.datasets.file_readers import Row
from tts_async.pipeline.importing.importers import evolution
from tts_async.pipeline.importing.importers.importer import (
    ImportNotes,
    has_json_keys,
    iter_json_lines,
    open_binary,
    read_json_document,
    translate_format_errors,
)

type _Record = dict[str, Any]

_TOOL_NAME = "OpenEvolve"
_OUTPUT_DIRECTORY_NAMES = ("checkpoints", "openevolve_output")


@dataclass
class _RunIndex:
    """The files of one run, and what must be known about it before its rows are written."""

    paths: list[Path]
    program_ids: set[str] = field(default_factory=set)  # Including those that appear only as a parent.
    # The programs that no model generated, by id: a copy maps to its source, and an initial program to None.
    originals: dict[str, str | None] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)
    initial_program: evolution.InitialProgram | None = None


class OpenEvolveImporter:
    name = _TOOL_NAME

    def recognizes_path(self, path: Path) -> bool:
        return (
            ((path / "programs").is_dir() and has_json_keys(path / "metadata.json", "islands"))
            or has_json_keys(path, "child_id", "parent_metrics", "child_metrics")
            or ("_failures." in path.name and has_json_keys(path, "iteration", "error", "evolution_mode"))
        )

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        labeler = evolution.TreeLabeler("openevolve", notes)
        # A checkpoint always has the code, so it takes precedence over a trace.
        for run in _index_runs(sorted(paths, key=Path.is_file)):
            path = run.paths[0].absolute()
            name = next((item.name for item in path.parents if item.name not in _OUTPUT_DIRECTORY_NAMES), "")
            initial = run.initial_program or evolution.InitialProgram()
            yield from labeler.label_rows(_read_run(run, notes), run.paths[0], name, initial, run.models)


def _read_run(run: _RunIndex, notes: ImportNotes) -> Iterator[Row]:
    """Yield a row for each program of `run` that a model generated, once even if several files have it.

    `notes` gets the numbers of omitted items: initial programs, copies of other programs, and iterations that
    left no program.
    """
    initial_count = sum(original is None for original in run.originals.values())
    notes.count_omitted(*evolution.INITIAL_PROGRAM, initial_count)
    notes.count_omitted(*evolution.COPIED_PROGRAM, len(run.originals) - initial_count)
    seen_ids = set(run.originals)  # Treating initial programs and copies as seen skips them.
    iterations = set[int]()
    for path in run.paths:
        with translate_format_errors(path, _TOOL_NAME):
            for location, program in _iter_programs(path, seen_ids):
                iterations.add(program["iteration_found"])
                yield location, _convert_program(program, run)
    notes.count_omitted(
        "iteration",
        "they failed or their programs were not kept, so their tokens are not counted. To record "
        "every iteration, set enabled and include_failures under evolution_trace",
        max(iterations, default=0) - len(iterations),
    )


def _index_runs(paths: Sequence[Path]) -> list[_RunIndex]:
    """Group `paths` into runs. Program IDs are UUIDs, so files that share one belong to the same run."""
    runs: list[_RunIndex] = []
    read_ids: set[str] = set()
    for path in paths:
        index = _RunIndex([path])
        with translate_format_errors(path, _TOOL_NAME):
            if path.is_dir():
                index.program_ids.update(file.stem for file in (path / "programs").glob("*.json"))
            for _, program in _iter_programs(path, read_ids if path.is_dir() else set()):
                _add_program(index, program)
        related_runs = [run for run in runs if not run.program_ids.isdisjoint(index.program_ids)]
        runs = [run for run in runs if not any(run is related for related in related_runs[1:])]
        if not related_runs:
            runs.append(index)
            continue
        run = related_runs[0]
        for other in (*related_runs[1:], index):
            run.paths = sorted(run.paths + other.paths, key=Path.is_file)
            run.program_ids |= other.program_ids
            run.originals = other.originals | run.originals
            run.models |= other.models
            run.initial_program = run.initial_program or other.initial_program
    return runs


def _add_program(index: _RunIndex, program: _Record) -> None:
    """Record the ids and the model of `program` in `index`, and whether it is initial or a copy."""
    metadata, parent_id = program.get("metadata") or {}, program["parent_id"]
    if "is_failure" not in program:
        index.program_ids.add(program["id"])
    if parent_id is None:
        index.originals[program["id"]] = None
        index.initial_program = evolution.InitialProgram(program["code"], _compute_score(program["metrics"]))
        return
    index.program_ids.add(parent_id)
    # OpenEvolve keeps separate populations, called islands, and copies programs between them.
    is_copy = metadata.get("migrant") or metadata.keys() == {"island"}
    if is_copy:
        index.originals[program["id"]] = parent_id
        return
    if program.get("generation") == 1:  # Its parent is the initial program, which may not have been kept.
        index.originals.setdefault(parent_id, None)
        if "parent_metrics" in program and not index.initial_program:
            score = _compute_score(program["parent_metrics"])
            index.initial_program = evolution.InitialProgram(program["parent_code"], score)
    if model := _get_model(metadata):
        index.models.add(model)


def _iter_programs(path: Path, seen_ids: set[str]) -> Iterator[tuple[str, _Record]]:
    """Yield the location and record of each program in `path`, and add its id to `seen_ids`.

    Programs that are already in `seen_ids` are skipped. A trace's entries are converted to the fields that a
    checkpoint uses.
    """
    if path.is_dir():
        for file_path in sorted((path / "programs").glob("*.json")):
            if file_path.stem not in seen_ids:
                seen_ids.add(file_path.stem)
                with translate_format_errors(file_path, _TOOL_NAME), file_path.open("rb") as file:
                    program = read_json_document(file)
                yield str(file_path), program
        return
    for location, entry in _iter_trace_entries(path):
        program = {"parent_id": entry["parent_id"], "iteration_found": entry["iteration"]}
        if "child_id" in entry:
            program |= {key: entry.get(key) for key in ("generation", "metadata", "parent_code")}
            program |= {
                "id": entry["child_id"],
                "code": entry.get("child_code"),
                "metrics": entry["child_metrics"],
                "parent_metrics": entry["parent_metrics"],
            }
        elif entry["token_usage"] and entry["parent_id"]:
            # A response that gave no program is an attempt too.
            program |= {
                "id": f"failure at {entry['timestamp']}",
                "is_failure": True,
                "code": None,
                "metrics": {},
            }
            program["metadata"] = {"token_usage": entry["token_usage"]}
        else:
            continue
        if program["id"] not in seen_ids:
            seen_ids.add(program["id"])
            yield location, program


def _iter_trace_entries(path: Path) -> Iterator[tuple[str, _Record]]:
    if not has_json_keys(path, "total_traces"):
        yield from iter_json_lines(path, _TOOL_NAME)
        return
    with open_binary(path) as file:
        entries = read_json_document(file)["traces"]
    yield from ((f"{path}, item {number}", entry) for number, entry in enumerate(entries, 1))


def _convert_program(program: _Record, run: _RunIndex) -> _Record:
    """Return `program` as a row of the table format that all importers produce."""
    metadata = program.get("metadata") or {}
    usage, model = metadata.get("token_usage") or {}, _get_model(metadata)
    return {
        "id": program["id"],
        "parent_id": evolution.resolve_parent(program["parent_id"], run.originals),
        "step": program["iteration_found"],
        "text": evolution.format_program(program["code"], program.get("language")),
        "score": _compute_score(program["metrics"]),
        "drawn": model,
        "randomized": model is not None,  # The ensemble draws each model with fixed weights.
        "input_tokens": usage.get("prompt_tokens"),
        "output_tokens": usage.get("completion_tokens"),
    }


def _get_model(metadata: _Record) -> str | None:
    model: str | None = metadata.get("llm_model") or (metadata.get("token_usage") or {}).get("model")
    return model


def _compute_score(metrics: _Record) -> float | None:
    """Return `combined_score`, or else the mean of `metrics`, as OpenEvolve does. A crash has no score."""
    if "combined_score" in metrics:
        return evolution.get_finite_number(metrics["combined_score"])
    numbers = [number for number in map(evolution.get_finite_number, metrics.values()) if number is not None]
    return fmean(numbers) if numbers and metrics.keys() - {"error", "timeout"} else None
