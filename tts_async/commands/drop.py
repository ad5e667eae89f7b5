"""The `drop` command: remove experiments, models or problems from a run, so that their names can be reused.

The unit of a drop is a group: all seeds of one experiment on one problem.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tts_async.commands.merge import merge_into
from tts_async.config.job import get_base_setting
from tts_async.config.validation import suggest_name
from tts_async.errors import InputError
from tts_async.pipeline.analysis.inference.named_pairs import find_experiments, format_experiment_name
from tts_async.pipeline.runner import mark_outdated, require_plan
from tts_async.store import status
from tts_async.store.forks import add_fork_groups
from tts_async.store.retired import begin_drop, finish_drops, list_drops, remove_drop
from tts_async.store.run import RETIRED, Run, translate_corruption_errors
from tts_async.store.schemas import EXPERIMENT_COLUMNS, GROUP_COLUMNS, PAID_TABLES
from tts_async.store.writer import MergeKind, RunWriter
from tts_async.utils.text import format_count, format_usd

_MAX_LISTED_EXPERIMENTS = 10


@dataclass(frozen=True)
class DropSelection:
    """The names to drop. A group is selected if it matches at least one name in every non-empty field."""

    experiments: Sequence[str] = ()
    models: Sequence[str] = ()
    problems: Sequence[str] = ()


def find_groups(run_directory: Path, selection: DropSelection) -> pl.DataFrame:
    """Return the stored or planned groups that match `selection`, with `answers`, `calls` and `usd`.

    Groups that were forked from a matching group are included, because they depend on its rows.
    """
    run = Run(run_directory)
    if not (selection.experiments or selection.models or selection.problems):
        raise InputError("Select what to drop with --experiment, --model or --problem.")
    if run.manifest.imported_from:
        raise InputError(
            f"{run_directory} contains imported trajectories. Remove the rows from the source file, and "
            "import it again."
        )
    require_plan(run)
    with translate_corruption_errors(run_directory):
        groups = _read_groups(run)
    is_selected = pl.lit(True)
    if selection.experiments:
        experiments = groups.select(EXPERIMENT_COLUMNS).unique(maintain_order=True).to_dicts()
        labels = [
            label for name in selection.experiments for label in find_experiments(experiments, name, run)
        ]
        is_selected &= pl.struct(EXPERIMENT_COLUMNS).is_in(pl.Series(labels).implode())
    if selection.models:
        is_selected &= pl.any_horizontal(_build_model_filter(run, groups, name) for name in selection.models)
    if selection.problems:
        is_selected &= pl.any_horizontal(
            _build_problem_filter(run, groups, name) for name in selection.problems
        )
    if (selected_groups := groups.filter(is_selected)).is_empty():
        raise InputError(
            f"Nothing in {run_directory} matches all of these options at once. Run drop separately for each."
        )
    return groups.join(
        add_fork_groups(run, selected_groups), on=GROUP_COLUMNS, how="semi", maintain_order="left"
    )


def describe_groups(groups: pl.DataFrame) -> str:
    """Summarize the result of `find_groups` by experiment, for the confirmation prompt."""
    call_count, usd = groups.select(pl.col("calls", "usd").sum()).row(0)
    cost = f", which cost {format_usd(usd)} and still count as spent" if usd else ""
    lines = [f"This will drop {format_count(call_count, 'call')}{cost}:"]
    totals = groups.group_by(EXPERIMENT_COLUMNS, maintain_order=True).agg(
        pl.col("answers").sum(), problems=pl.len()
    )
    for row in totals.head(_MAX_LISTED_EXPERIMENTS).to_dicts():
        answers, problems = format_count(row["answers"], "answer"), format_count(row["problems"], "problem")
        lines.append(f"  {format_experiment_name(row)}: {answers} to {problems}")
    if totals.height > _MAX_LISTED_EXPERIMENTS:
        lines.append(f"  and {format_count(totals.height - _MAX_LISTED_EXPERIMENTS, 'more experiment')}")
    return "\n".join(lines)


def drop_groups(run_directory: Path, groups: pl.DataFrame) -> Path:
    """Move the rows of `groups` out of the run, and return the directory that now contains them."""
    with translate_corruption_errors(run_directory), RunWriter(run_directory) as writer:
        run = Run(run_directory)
        mark_outdated(run, "grade")
        (run_directory / status.STATUS_FILE).unlink(missing_ok=True)
        # Opening the writer completed any interrupted drop, which may have removed these groups already.
        if (remaining := groups.join(_read_groups(run), on=GROUP_COLUMNS, how="semi")).height:
            begin_drop(run, remaining)
            finish_drops(run_directory, {name: writer.get_table(name) for name in PAID_TABLES})
    return list_drops(run_directory)[-1]


def undo_drop(run_directory: Path) -> list[str]:
    """Restore the rows of the most recent drop, and return messages for the user."""
    Run(run_directory)  # Raises InputError if this is not a run directory.
    with (
        translate_corruption_errors(run_directory),
        RunWriter(run_directory, resumed_merge=MergeKind.UNDO) as writer,
    ):
        if not (drops := list_drops(run_directory)):
            raise InputError(f"{run_directory} has no drop to undo.")
        command = shlex.join(["tts-async", "drop", str(run_directory), "--undo"])
        result, _ = merge_into(writer, [Run(drops[-1])], command, is_undo=True)
        remove_drop(run_directory, drops[-1])
    messages = []
    if result.retired_trajectory_count:
        messages.append(
            f"{format_count(result.retired_trajectory_count, 'trajectory')} had been generated again since "
            f"the drop. The newer copies are now in {run_directory / RETIRED}."
        )
    return [*messages, f"Restored {format_count(result.added_call_count, 'call')}."]


def _read_groups(run: Run) -> pl.DataFrame:
    """Return every stored or planned group of `run`, with its totals and the models `drawn` in it."""
    calls = run.calls().filter(stage="generate").group_by(*GROUP_COLUMNS, "drawn")
    queries = [
        run.open_table("plan").scan().select(GROUP_COLUMNS).unique(),
        run.open_table("answers").scan().group_by(GROUP_COLUMNS).agg(answers=pl.len()),
        calls.agg(calls=pl.len(), usd=pl.col("cost").sum()),
    ]
    rows = pl.concat([query.collect(engine="streaming") for query in queries], how="diagonal")
    totals = pl.col("answers", "calls", "usd").sum()
    return rows.group_by(GROUP_COLUMNS).agg(totals, pl.col("drawn").drop_nulls()).sort(GROUP_COLUMNS)


def _build_model_filter(run: Run, groups: pl.DataFrame, name: str) -> pl.Expr:
    """Return a filter for the experiments that use the model or mix `name`, including its sweep points.

    Whole experiments are selected. Dropping only the problems that drew the model would bias the rest.
    """
    job = run.manifest.job
    labels = []
    all_names = set()
    experiments = groups.group_by(EXPERIMENT_COLUMNS).agg(pl.col("drawn").explode().drop_nulls().unique())
    for row in experiments.to_dicts():
        names = {row["model"], *job.get_members(row["model"]), *row.pop("drawn")}
        names |= set(map(get_base_setting, names))
        all_names |= names
        if name in names:
            labels.append(row)
    if not labels:
        raise InputError(
            f"No experiment in {run.directory} uses {name!r}. {suggest_name(name, sorted(all_names))}"
        )
    return pl.struct(EXPERIMENT_COLUMNS).is_in(pl.Series(labels).implode())


def _build_problem_filter(run: Run, groups: pl.DataFrame, name: str) -> pl.Expr:
    """Return a filter for the problem `name`, which is an id or `benchmark/id`."""
    is_match = (pl.col("problem") == name) | (pl.concat_str("benchmark", "problem", separator="/") == name)
    problems = groups.filter(is_match).select("benchmark", "problem").unique(maintain_order=True)
    if problems.is_empty():
        raise InputError(
            f"{run.directory} has no problem {name!r}. Its ids are in {run.get_table_path('problems')}."
        )
    if problems.height > 1:
        raise InputError(
            f"Several benchmarks have a problem {name!r}. Name one, such as {'/'.join(problems.row(0))}."
        )
    return is_match
