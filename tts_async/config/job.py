"""A validated job, with its mixes and its sweeps expanded into experiments."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from tts_async import plugins
from tts_async.config.analysis import AnalysisSettings
from tts_async.config.benchmark import Benchmark
from tts_async.config.endpoint import Endpoint, Model, Precision, detect_default_precision
from tts_async.config.experiment_names import FORK_PREFIX
from tts_async.config.section import Section
from tts_async.methods.stored import STORED_METHOD
from tts_async.utils.redaction import find_secrets, find_url_secrets, redact_settings, redact_url

# A trajectory is stalled if this many consecutive states have one final answer, or one best score so far.
STALL_STATES = 3
SCORE_TOLERANCE = 1e-4  # Scores are equal within this fraction of their size or range, whichever is less.


def get_base_setting(setting: str) -> str:
    """Return the model or mix that a sweep derived `setting` from: `oss` for both `oss@t0.5` and `oss`."""
    return setting.partition("@")[0]


class Mix(Section):
    """A `[mixes.*]` table: several models, and the rule for drawing one of them for each call."""

    models: tuple[str, ...] = Field(min_length=1)
    concentration: float | None = Field(None, ge=0, le=1)
    weights: tuple[NonNegativeFloat, ...] | None = None
    anneal: tuple[float, float] | None = None
    policy: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_weighting(self) -> Self:
        keys = [
            key for key in ("concentration", "weights", "anneal", "policy") if getattr(self, key) is not None
        ]
        if len(keys) > 1:
            raise ValueError(f"{' and '.join(keys)} each set the weights. Keep one of them.")
        if self.weights is not None and (len(self.weights) != len(self.models) or not any(self.weights)):
            raise ValueError(f"weights needs {len(self.models)} numbers, one for each model, not all zero.")
        if self.anneal and not all(0 <= concentration <= 1 for concentration in self.anneal):
            raise ValueError("anneal is the first and last concentration. Both must be from 0 to 1.")
        if self.options and not self.policy:
            raise ValueError("options are passed to a policy. Set policy, or remove them.")
        return self


class Fork(Section):
    """An experiment's `fork`: continue the trajectories of `source` that satisfy `where` at `state`."""

    source: str
    state: int = Field(ge=1, strict=True)
    where: Literal["all", "stalled", "stuck"] = "all"


class Experiment(Section):
    """One method with one model setting on one benchmark."""

    benchmark: str
    method: str  # A built-in name, or `/path/file.py:Name`.
    model: str  # A name under [models] or [mixes].
    seeds: PositiveInt
    states: PositiveInt
    population: PositiveInt = 1
    parents: PositiveInt | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    name: str | None = None
    prompts: str | None = None  # A directory of prompts for this experiment only.
    stop: Literal["agreement"] | None = None
    fork: Fork | None = None
    source: tuple[str, str, str, str] | None = None  # The label of the experiment that `fork.source` names.
    initial_answer: str | None = None  # The problem column that holds every answer of state 1.

    # The remaining fields are derived from the method, so that reading a run does not need its code.
    # Whether the answers are independent samples. False with `stop`, which makes their number depend on them.
    independent: bool = False
    own_output: bool = False  # Whether the method defines `output` (f_o in the paper).
    uses: tuple[str, ...] = ()  # The models that the method called by name in its dry run.
    uses_feedback: bool = False  # Whether the method or its policy read a grader's score in the dry run.
    columns: tuple[str, ...] = ()  # The problem columns that it reads, from `plugins.find_column_names`.
    # Whether each sample is drawn the same way at any population, so that a larger one extends a smaller one.
    extensible: bool = False
    # Whether it was imported with parent links that branch or are broken, so that its steps are depths.
    is_tree: bool = False

    @property
    def method_name(self) -> str:
        return plugins.get_short_name(self.method)

    @property
    def is_stored(self) -> bool:
        """Whether its trajectories are copied from the run that `options` names."""
        return self.method == STORED_METHOD

    @property
    def has_attractor_search(self) -> bool:
        """False for a single state, and with `stop`, which ends a trajectory before an attractor can show."""
        return self.states > 1 and not self.stop and not self.fork

    @property
    def fork_step(self) -> int:
        """The number of first states that belong to the source, which is 0 without `fork`."""
        return self.fork.state if self.fork else 0

    @property
    def answer_count(self) -> int:
        """The number of answers that one trajectory stores if it does not end early."""
        return (self.states - self.fork_step) * self.population

    @property
    def origin(self) -> str:
        """The part of the variant that identifies an arm's starting states. Empty for other experiments."""
        if self.fork and self.source:
            source = ",".join(" ".join(self.source[1:]).split())
            return f"{FORK_PREFIX}{source}:{self.fork.state}:{self.fork.where}"
        return f"initial={self.initial_answer}" if self.initial_answer else ""

    @property
    def variant(self) -> str:
        """The text that distinguishes uses of one method, such as `N=12 K=3`. Empty for a plain chain."""
        # The path of another run is omitted, because moving that run must not change any request key.
        options = {} if self.is_stored else self.options
        return self.format_variant(redact_settings(options) if options else {})

    def format_variant(self, options: Mapping[str, Any]) -> str:
        """Return the variant that this experiment would have with `options`."""
        sizes = {}
        if not self.is_tree:  # A tree's width is a result, not a setting.
            shows_population = self.population > 1 and not self.extensible
            sizes = {"N": self.population if shows_population else None, "K": self.parents}
        settings = sizes | dict(sorted(options.items()))
        words = (
            f"{key}={value}" for key, value in [*settings.items(), ("stop", self.stop)] if value is not None
        )
        return " ".join(filter(None, [self.name, *words, self.origin]))

    @property
    def label(self) -> tuple[str, str, str, str]:
        """The values of `EXPERIMENT_COLUMNS` in the stored tables."""
        return self.benchmark, self.method_name, self.variant, self.model


class Job(Section):
    """A job file merged with its includes, with every sweep expanded into experiments."""

    name: str
    file: str | None = None
    overrides: tuple[str, ...] = ()  # The arguments of `--set`, which apply whenever `file` is read again.
    budget_usd: NonNegativeFloat | None = None
    prompts: str | None = None
    endpoints: dict[str, Endpoint] = Field(default_factory=dict)
    models: dict[str, Model] = Field(default_factory=dict)
    mixes: dict[str, Mix] = Field(default_factory=dict)
    benchmarks: dict[str, Benchmark] = Field(default_factory=dict)
    experiments: tuple[Experiment, ...] = ()
    analysis: AnalysisSettings = AnalysisSettings()

    def get_members(self, setting: str) -> tuple[str, ...]:
        """Return the names of the models in `setting`, a model or a mix, with the primary first."""
        return self.mixes[setting].models if setting in self.mixes else (setting,)

    def depends_on_length(self, setting: str) -> bool:
        """Return whether `setting` would draw different models if a trajectory had more states."""
        mix = self.mixes.get(setting)
        return bool(mix and (mix.anneal or mix.policy))

    def find_control(self, experiment: Experiment) -> Experiment | None:
        """Return the control of `experiment`, or None if there is none or it has no attractor search.

        The control is the largest experiment of independent samples with the same benchmark, model and
        prompts.
        """
        if not experiment.has_attractor_search:
            return None
        get_conditions = attrgetter("benchmark", "model", "prompts")
        candidates = (
            other
            for other in self.experiments
            if other.independent and get_conditions(other) == get_conditions(experiment)
        )
        return max(candidates, key=lambda other: other.seeds * other.population, default=None)

    def get_generation_models(self) -> list[str]:
        """Return the names of the models that the experiments call during generation."""
        names = (
            name
            for experiment in self.experiments
            for name in (*self.get_members(experiment.model), *experiment.uses)
        )
        return list(dict.fromkeys(names))

    def get_judges(self, benchmark: str) -> tuple[str | None, str | None]:
        """Return the judge and the audit judge of `benchmark`, or two Nones if its grader calls no judge."""
        settings = self.benchmarks[benchmark]
        may_call_judge = settings.grader_name == "judge" or plugins.is_custom(settings.grader_name)
        return (settings.judge, settings.audit_judge) if may_call_judge and settings.judge else (None, None)

    def get_evaluation_models(self) -> list[str]:
        """Return the names of the judges, extractors, summariser and embedder that later stages call."""
        names = [name for experiment in self.experiments for name in self.get_judges(experiment.benchmark)]
        names += [self.benchmarks[experiment.benchmark].extractor for experiment in self.experiments]
        if self.analysis.group_by == "embedding":
            names += [self.analysis.summarizer, self.analysis.embedder]
        return list(dict.fromkeys(name for name in names if name))

    def get_used_models(self) -> list[str]:
        """Return the names of the models that any stage calls."""
        return list(dict.fromkeys([*self.get_generation_models(), *self.get_evaluation_models()]))

    def get_precision(self, model_name: str) -> Precision | None:
        """Return the precision at which `model_name` is served, or None if its endpoint is not local."""
        model = self.models[model_name]
        if self.endpoints[model.endpoint].serve != "local":
            return None
        return model.precision or detect_default_precision()

    def get_plugin_files(self) -> set[str]:
        """Return the paths of the files that define custom methods, policies and graders."""
        references = [experiment.method for experiment in self.experiments]
        references += [mix.policy or "" for mix in self.mixes.values()]
        references += [benchmark.grader_name for benchmark in self.benchmarks.values()]
        return {
            str(plugins.get_file_path(reference)) for reference in references if plugins.is_custom(reference)
        }

    def find_secrets(self) -> set[str]:
        """Return the credentials in this job's URLs, `extra_body` tables and `options` tables."""
        tables = [model.extra_body for model in self.models.values()]
        tables += [experiment.options for experiment in self.experiments]
        tables += [mix.options for mix in self.mixes.values()]
        urls = (url for endpoint in self.endpoints.values() for url in endpoint.urls)
        return {*find_secrets(tables), *(secret for url in urls for secret in find_url_secrets(url))}

    def redact_secrets(self) -> Self:
        """Return a copy of this job with its credentials replaced, which is safe to store."""
        urls = (url for endpoint in self.endpoints.values() for url in endpoint.urls)
        # An argument of `--set` with any of these is omitted. A swap command may contain a credential too.
        private_texts = {*self.find_secrets(), *(url for url in urls if redact_url(url) != url), "swap"}
        overrides = tuple(item for item in self.overrides if not any(text in item for text in private_texts))

        def redact_table[S: Section](section: S, key: str) -> S:
            return section.model_copy(update={key: redact_settings(getattr(section, key))})

        return self.model_copy(
            update={
                "overrides": overrides,
                "endpoints": {
                    name: endpoint.model_copy(update={"urls": tuple(map(redact_url, endpoint.urls))})
                    for name, endpoint in self.endpoints.items()
                },
                "models": {name: redact_table(model, "extra_body") for name, model in self.models.items()},
                "mixes": {name: redact_table(mix, "options") for name, mix in self.mixes.items()},
                "experiments": tuple(redact_table(experiment, "options") for experiment in self.experiments),
            }
        )
