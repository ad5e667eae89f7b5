"""The data of the progress screen: the run's status and its newest answers."""

from functools import lru_cache

import polars as pl

from tts_async.commands.status import get_run_status
from tts_async.commands.status_notices import describe_state, list_delays, list_errors
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.pipeline.report.explorer.programs import is_bare_program
from tts_async.pipeline.report.explorer.trajectories import describe_experiment
from tts_async.pipeline.report.results import Row, get_label
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.status import STATUS_FILE, Status, read_status
from tts_async.viewer.watcher import RunWatcher, stat_files

_NEWEST_ANSWER_COUNT = 12
_EXCERPT_LENGTH = 400
_MAX_LISTED_FAILURES = 20
_STATUS_KEYS = ("state", "stage", "answers", "seconds_left", "spend", "models", "tasks")


class ProgressScreen:
    """Builds the JSON document that the progress screen polls."""

    def __init__(self, watcher: RunWatcher) -> None:
        self._watcher = watcher
        # A killed run has no reliable status file. Counting its rows takes seconds, so the result is cached.
        self._compute_status = lru_cache(1)(lambda _stats: get_run_status(watcher.directory))
        self._list_failures = lru_cache(1)(lambda _summary: _list_failed_trajectories(Run(watcher.directory)))

    def get_status(self) -> Status:
        """Return what the `status` command shows."""
        directory = self._watcher.directory
        return read_status(directory) or self._compute_status(
            (self._watcher.stat_tables(), stat_files(directory / STATUS_FILE))
        )

    def build_document(self) -> Row:
        status = self.get_status()
        texts = TextTable()
        newest = [
            row
            | describe_experiment(get_label(row))
            | {"text": texts.add_text(_extract_ending(row["text"] or ""))}
            for row in _read_newest_answers(Run(self._watcher.directory)).to_dicts()
        ]
        return {
            **{key: status.get(key) for key in _STATUS_KEYS},
            "activity": describe_state(status),
            "notices": [*list_delays(status), *list_errors(status)],
            "failures": self._list_failures(repr(status["failures"])) if status["failures"] else [],
            "newest": newest,
            **texts.to_document(),
        }


def _list_failed_trajectories(run: Run) -> list[Row]:
    """Return the position and cause of a failed call in each of the trajectories that failed last."""
    failures = run.failures().filter(stage="generate").unique(TRAJECTORY_COLUMNS, maintain_order=True)
    rows = failures.tail(_MAX_LISTED_FAILURES).reverse().select(*TRAJECTORY_COLUMNS, "step", "slot", "cause")
    return [row | describe_experiment(get_label(row)) for row in rows.to_dicts()]


def _read_newest_answers(run: Run) -> pl.DataFrame:
    """Return the newest answers, latest first.

    This bypasses the watcher's snapshot, which would also parse the much longer journal of `calls`.
    """
    # The last row group is the journal. If it has too few rows, the row groups before it are read too.
    *_, journal = row_groups = list(run.open_table("answers").exclude_parts(lambda _: True).iter_row_groups())
    columns = [*TRAJECTORY_COLUMNS, "step", "slot", "drawn", "text"]
    newest_groups = [journal] if journal.row_count >= _NEWEST_ANSWER_COUNT else row_groups[-3:]
    rows = pl.concat(group.read(columns).tail(_NEWEST_ANSWER_COUNT) for group in newest_groups)
    return rows.tail(_NEWEST_ANSWER_COUNT).reverse()


def _extract_ending(text: str) -> str:
    """Return the end of `text`, starting at a paragraph break if possible so that no formula is split."""
    if len(text := text.strip()) <= _EXCERPT_LENGTH:
        return text
    ending = text[-_EXCERPT_LENGTH:].split("\n\n", 1)[-1]
    # Markdown would turn a program's comments into headings.
    starts_in_code = text[: -len(ending)].count("```") % 2 == 1 or is_bare_program(text)
    return f"```\n…\n{ending}" if starts_in_code else f"… {ending}"
