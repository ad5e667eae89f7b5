"""The answers that a method would return from each state (the output function, f_o in the paper).

The selection is stored, so that a run can be read without executing the method's code.
"""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import polars as pl

from tts_async import plugins
from tts_async.config.job import Experiment
from tts_async.methods import method as methods
from tts_async.methods.method import Candidate
from tts_async.methods.registry import build_method
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput, compute_package_digest
from tts_async.session.trust import describe_untrusted_code
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES
from tts_async.store.snapshot import create_empty_frame
from tts_async.utils.hashing import stable_hash


class _AnswerRow(NamedTuple):
    """An answer, with its stored row of `outputs`. The last three fields are None if it has no such row."""

    trajectory_index: int
    step: int
    key: int
    slot: int
    canonical: str | None
    score: float | None
    output: bool | None
    basis: int | None
    method: int | None  # The version of the output function.


def compute_output_version(session: Session, experiment: Experiment) -> int | None:
    """Return a hash of the code of `experiment`'s output function, or None if that code is untrusted."""
    return next(iter(_compute_versions(session, experiment)), None)


def _compute_versions(session: Session, experiment: Experiment) -> list[int]:
    """Return the version of `experiment`'s output function, then its versions in older releases.

    The list is empty if the code is untrusted.
    """
    reference = experiment.method
    if not session.is_trusted(reference):
        return []
    if plugins.is_custom(reference):
        digest = plugins.compute_digest(
            plugins.get_file_path(reference), plugins.get_short_name(reference), "output"
        )
        code_hash, legacy_digests = plugins.split_digest(digest)
        return [stable_hash(text) for text in (code_hash, *legacy_digests)]
    return [stable_hash(compute_package_digest(methods.__file__))]


def choose_outputs(session: Session, grades: pl.DataFrame) -> tuple[pl.DataFrame, list[MissingOutput]]:
    """Return the rows of the `outputs` table, and the outputs that could not be computed.

    A state keeps its stored rows if its answers and its method are unchanged.
    """
    schema = create_empty_frame(FILE_TABLES["outputs"]).schema
    experiments = {
        experiment.label: experiment for experiment in session.job.experiments if experiment.own_output
    }
    labels = pl.DataFrame(list(experiments), dict.fromkeys(EXPERIMENT_COLUMNS, pl.String), orient="row")
    plan = session.run.read_plan().join(
        labels.with_row_index("experiment"), on=EXPERIMENT_COLUMNS, maintain_order="left"
    )
    if plan.is_empty():
        return pl.DataFrame(schema=schema), []
    answers = (
        session.run.read_planned_rows("answers", plan, ["score"])
        .join(grades.select("key", "canonical"), on="key", how="left")
        .join(session.run.open_table("outputs").read(), on="key", how="left")
        .sort("index", "step", "slot")  # `index` is the row number of the answer's trajectory in `plan`.
    )
    answers = answers.with_columns(plan["experiment"].gather(answers["index"]))
    frames, missing = [pl.DataFrame(schema=schema)], []
    for experiment_index, experiment in enumerate(experiments.values()):
        rows, error_message = _select_outputs(
            experiment, _compute_versions(session, experiment), answers.filter(experiment=experiment_index)
        )
        frames.append(pl.DataFrame(rows, schema, orient="row"))
        if error_message:
            message = f"The outputs and accuracy of {experiment.method_name} are unknown: {error_message}"
            missing.append(MissingOutput(message))
    return pl.concat(frames), list(dict.fromkeys(missing))


def _select_outputs(
    experiment: Experiment, versions: list[int], answers: pl.DataFrame
) -> tuple[list[tuple[object, ...]], str | None]:
    """Return the `outputs` rows for the `answers` of `experiment`, and an error message if a state failed.

    A state's stored rows are reused if its `basis`, the hash of its candidates, is unchanged and they were
    computed by one of `versions` of the output function. Empty `versions` means that the code is untrusted:
    it is not run, and rows of any version are reused.
    """
    rows: list[tuple[object, ...]] = []
    method = error_message = None
    columns = answers.rename({"index": "trajectory_index"}).select(_AnswerRow._fields)
    for _, members in groupby(
        map(_AnswerRow._make, columns.iter_rows()), attrgetter("trajectory_index", "step")
    ):
        state = list(members)
        candidates = [(row.slot, row.canonical, row.score) for row in state]
        basis = stable_hash(candidates)
        if all(row.basis == basis and (not versions or row.method in versions) for row in state):
            rows += [(row.key, row.output, basis, versions[0] if versions else row.method) for row in state]
        elif not versions:
            error_message = describe_untrusted_code(experiment.method)
        else:
            method = method or build_method(experiment)
            try:
                slots = {
                    output.slot for output in method.output([Candidate(*fields) for fields in candidates])
                }
            except Exception as error:
                error_message = error_message or plugins.describe_exception(error, experiment.method)
            else:
                rows += [(row.key, row.slot in slots, basis, versions[0]) for row in state]
    return rows, error_message
