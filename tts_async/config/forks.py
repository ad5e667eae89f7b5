"""Resolving the source of a `fork`, and finding the control of an arm."""

from collections.abc import Sequence

from tts_async.config.experiment_names import format_label, match_labels
from tts_async.config.job import STALL_STATES, Experiment, Job
from tts_async.config.sweeps import InvalidKeyError


def resolve_fork(arm: Experiment, experiments: Sequence[Experiment], job: Job) -> Experiment:
    """Return `arm` linked to its source among `experiments`. Raises InvalidKeyError.

    Each trajectory of the source is forked once, so the result has at most the source's seeds.
    """
    if (fork := arm.fork) is None:
        return arm
    candidates = {
        item.label: item for item in experiments if item.benchmark == arm.benchmark and not item.fork
    }
    if len(labels := match_labels(candidates, fork.source)) != 1:
        names = ", ".join(map(format_label, labels or candidates)) or "none"
        raise InvalidKeyError(
            "fork",
            f"source {fork.source!r} matches {len(labels)} experiments on {arm.benchmark}, and must match "
            f"one that is not a fork. The choices are: {names}. To fork another job's experiment, include "
            "that job.",
        )
    source = candidates[labels[0]]
    name = format_label(source.label)
    checks = (
        (source.independent, f"{name} has only independent samples. Choose a sequential source."),
        (fork.state > source.states, f"state is {fork.state}, but {name} has {source.states} states."),
        (
            arm.states <= fork.state,
            f"states includes the prefix. Set it above {fork.state}, with a sequential method.",
        ),
        (
            arm.population != source.population,
            f"A state of {name} has {source.population} answers, and one of this arm has {arm.population}. "
            "Use the same population.",
        ),
        (
            fork.where != "all" and fork.state < STALL_STATES,
            f'where = "{fork.where}" reads {STALL_STATES} states. Set state to {STALL_STATES} or more.',
        ),
        (
            fork.where == "stuck" and any(job.get_judges(arm.benchmark)),
            f'where = "stuck" needs verdicts, and the judge of {arm.benchmark} runs only after generation. '
            'Use where = "stalled": the analysis still separates correct and incorrect fork states.',
        ),
    )
    for has_failed, message in checks:
        if has_failed:
            raise InvalidKeyError("fork", message)
    return arm.model_copy(update={"source": source.label, "seeds": min(arm.seeds, source.seeds)})


def find_control_arm(arm: Experiment, experiments: Sequence[Experiment]) -> Experiment | None:
    """Return the experiment whose states, after the start of `arm`, are its control. It may be `arm`.

    For a fork, that is an arm with the source's setting, or else a source that is long enough. For
    `initial_answer`, it is the first experiment with the same planted answers.
    """
    covering = [item for item in experiments if item.states >= arm.states and item.seeds >= arm.seeds]
    arms = [item for item in covering if (item.benchmark, item.origin) == (arm.benchmark, arm.origin)]
    if not arm.fork:
        return next(iter(arms), None)
    source = next((item for item in experiments if item.label == arm.source), None)
    if source is None:
        return None
    arms += [item for item in covering if item is source and not item.stop]
    setting = _get_setting(_build_control_arm(arm, source))
    return next((item for item in arms if _get_setting(item) == setting), None)


def list_missing_controls(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Return an arm with the source's setting for each fork among `experiments` that has no control."""
    by_label = {experiment.label: experiment for experiment in experiments}
    return [
        _build_control_arm(arm, by_label[arm.source])
        for arm in experiments
        if arm.source and not find_control_arm(arm, experiments)
    ]


def _build_control_arm(arm: Experiment, source: Experiment) -> Experiment:
    """Return the arm that continues the setting of `source` over the states of `arm`."""
    if source.is_stored:  # Its own method makes no call, so the control uses that of `arm`.
        return arm.model_copy(update={key: getattr(source, key) for key in ("model", "name", "prompts")})
    keys = ("fork", "source", "states", "seeds", "stop", "initial_answer")
    return source.model_copy(update={key: getattr(arm, key) for key in keys})


def _get_setting(experiment: Experiment) -> tuple[object, ...]:
    return experiment.method, experiment.model, experiment.parents, experiment.options, experiment.prompts
