"""Optional dependencies, and the stages of a job that need them.

`python -m tts_async.config.extras JOB` prints the extras that a job needs, for the Makefile.
"""

import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from tts_async.config.job import Job
from tts_async.config.loader import load_job
from tts_async.errors import InputError


@dataclass(frozen=True)
class Feature:
    """A part of tts-async that imports optional `modules`."""

    name: str
    modules: tuple[str, ...]
    extra: str | None = None  # None if the modules are ordinary dependencies.
    max_python: tuple[int, int] | None = None  # Mirrors the environment marker in pyproject.toml.
    alternative: str = ""  # A sentence for the error message, on how to avoid needing the modules.

    def describe_missing(self) -> str | None:
        """Return an error message with the fix, or None if every module is installed."""
        missing = [module for module in self.modules if find_spec(module) is None]
        if not missing:
            return None
        command = f"pip install '.[{self.extra}]'" if self.extra else "pip install ."
        cause, location = "not installed", "In your clone of tts-async"
        if self.max_python and sys.version_info[:2] > self.max_python:
            cause = "not available for Python {}.{}".format(*sys.version_info[:2])
            location += ", with Python {}.{}".format(*self.max_python)
        verb = "is" if len(missing) == 1 else "are"
        problem = f"{self.name} needs {', '.join(missing)}, which {verb} {cause}."
        return f"{problem} {location}, run: {command}\n{self.alternative}".rstrip()


LOCAL_SERVER = Feature(
    'serve = "local"', ("torch", "transformers", "accelerate", "fastapi", "uvicorn", "openai"), extra="local"
)
GAMES = Feature("A Reasoning Gym benchmark", ("reasoning_gym",), extra="games")
RAY = Feature(
    "--ray",
    ("ray",),
    extra="ray",
    max_python=(3, 14),
    alternative="Or omit --ray to use this machine's cores.",
)
MINILM = Feature(
    "The MiniLM embedder",
    ("onnxruntime",),
    max_python=(3, 14),
    alternative='Or, under [analysis], set local_embedder = "words" or name an embedder. '
    "MiniLM is the default for summaries, and for a run that has used it before.",
)


def get_features(job: Job, stages: Collection[str] = ("generate", "grade", "embed")) -> list[Feature]:
    """Return the features that `job` uses in `stages`. "serve" stands for the command of that name."""
    evaluation_models = set(job.get_evaluation_models())
    embedding_models = {job.analysis.summarizer, job.analysis.embedder}
    models: dict[str, Collection[str]] = {
        "generate": job.get_generation_models(),
        "serve": job.get_generation_models(),
        "grade": evaluation_models - embedding_models,
        "embed": evaluation_models & embedding_models,
    }
    endpoints = {job.models[name].endpoint for stage in stages for name in models.get(stage, ())}
    # A stopping rule runs the grader during generation.
    graders = {
        job.benchmarks[experiment.benchmark].grader_name
        for experiment in job.experiments
        if "grade" in stages or "serve" in stages or ("generate" in stages and experiment.stop)
    }
    is_used = {
        LOCAL_SERVER: any(job.endpoints[name].serve == "local" for name in endpoints),
        GAMES: "games" in graders,
        MINILM: "embed" in stages and uses_minilm(job),
    }
    return [feature for feature, used in is_used.items() if used]


def uses_minilm(job: Job) -> bool:
    """Return whether the embed stage of `job` runs the MiniLM model."""
    analysis = job.analysis
    return (
        analysis.group_by == "embedding"
        and not analysis.embedder
        and analysis.effective_local_embedder == "minilm"
        and any(experiment.has_attractor_search for experiment in job.experiments)
    )


def describe_missing_features(features: Iterable[Feature]) -> list[str]:
    """Return an error message for each of `features` that lacks a module."""
    return [message for feature in dict.fromkeys(features) if (message := feature.describe_missing())]


def require_features(*features: Feature) -> None:
    """Raise InputError, with the fix, unless the modules of all `features` are installed."""
    if messages := describe_missing_features(features):
        raise InputError("\n".join(messages))


def get_required_extras(job: Job) -> list[str]:
    """Return the names of the package extras that `job` needs."""
    return [feature.extra for feature in get_features(job) if feature.extra]


if __name__ == "__main__":
    with suppress(InputError):  # The subsequent `run` command reports the error.
        print(*get_required_extras(load_job(sys.argv[1])))
