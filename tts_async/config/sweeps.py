"""Expanding one `[[experiments]]` table into every combination of its values."""

from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from tts_async import plugins
from tts_async.config.job import Experiment, Fork, Job, Mix
from tts_async.config.section import Section
from tts_async.config.validation import suggest_name
from tts_async.errors import InputError
from tts_async.methods.method import Method
from tts_async.methods.registry import BUILTIN_METHODS, resolve_method_class
from tts_async.methods.stored import STORED_METHOD

type OneOrMore[T] = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]
Size = Annotated[int, Field(ge=1, le=10_000, strict=True)]
MAX_SEEDS = 1_000
SeedCount = Annotated[int, Field(ge=1, le=MAX_SEEDS, strict=True)]


def _wrap_weights(value: object) -> object:
    """Return a single list of weights as a sweep with one point."""
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


class InvalidKeyError(Exception):
    """An invalid value in an `[[experiments]]` table. Its `args` are the key and the message."""


class Sweep(Section):
    """An `[[experiments]]` table as written. It stands for the Cartesian product of its lists."""

    name: str | None = Field(None, pattern=r"^[\w.-]{1,40}$")
    prompts: str | None = None
    benchmarks: OneOrMore[str]
    models: OneOrMore[str]
    method: OneOrMore[str]
    seeds: SeedCount | None = None
    states: OneOrMore[Size] | None = None
    population: OneOrMore[Size] | None = None
    parents: OneOrMore[Size] | None = None
    temperature: OneOrMore[NonNegativeFloat] | None = None
    concentration: OneOrMore[Annotated[float, Field(ge=0, le=1)]] | None = None
    weights: (
        Annotated[
            tuple[tuple[NonNegativeFloat, ...], ...], BeforeValidator(_wrap_weights), Field(min_length=1)
        ]
        | None
    ) = None
    options: dict[str, Any] = Field(default_factory=dict)
    stop: Literal["agreement"] | None = None
    fork: Fork | None = None
    initial_answer: str | None = Field(None, min_length=1)

    def expand_experiments(self, job: Job, seeds: int) -> Iterator[Experiment]:
        """Yield each experiment, and add the derived models and mixes to `job`. Raises InvalidKeyError.

        `seeds` applies if the table sets none.
        """
        self._check_keys(job)
        model_settings = self.expand_model_settings(job)
        columns = {method: _find_column_names(method) for method in self.method}
        for method, population, parents, benchmark, (model, states) in product(
            self.method, self.population or [None], self.parents or [None], self.benchmarks, model_settings
        ):
            method_class = _load_method_class(method)
            sizes = _resolve_sizes(method, {"states": states, "population": population, "parents": parents})
            is_independent = method_class.independent and sizes["states"] == 1
            if sizes["states"] == 1:
                self._check_single_state(method, is_vote=is_independent and sizes["population"] > 1)
            yield Experiment(
                fork=self.fork,
                initial_answer=self.initial_answer,
                stop=self.stop,
                independent=is_independent and not self.stop,
                name=self.name,
                prompts=self.prompts,
                extensible=is_independent and not job.depends_on_length(model),
                benchmark=benchmark,
                method=method,
                model=model,
                seeds=self.seeds or seeds,
                options=self.options,
                columns=columns[method],
                own_output=method_class.output is not Method.output,
                states=sizes["states"],
                population=sizes["population"],
                parents=sizes.get("parents"),
            )

    def count_experiments(self) -> int:
        axes = (self.benchmarks, self.models, self.method, self.population, self.parents)
        points = self.temperature or self.concentration or self.weights
        return prod(len(values) for values in (*axes, self.states, points) if values)

    def expand_model_settings(self, job: Job) -> list[tuple[str, int | None]]:
        """Return each swept model or mix with its number of states, and add the derived ones to `job`.

        A trajectory contains its shorter versions, so only the longest is run. If a mix's draws depend on the
        length, each length gets a derived mix instead, named like `annealed@s8`.
        """
        settings: list[tuple[str, int | None]] = []
        for name in (point for base in self.models for point in self._expand_model_setting(job, base)):
            if self.states and len(set(self.states)) > 1 and job.depends_on_length(name):
                job.mixes.update({f"{name}@s{states}": job.mixes[name] for states in self.states})
                settings += [(f"{name}@s{states}", states) for states in self.states]
            else:
                settings.append((name, max(self.states) if self.states else None))
        return settings

    def _check_keys(self, job: Job) -> None:
        """Raise InvalidKeyError if `benchmarks`, `options` or `prompts` is invalid for `job`."""
        for benchmark in self.benchmarks:
            if benchmark not in job.benchmarks:
                suggestion = suggest_name(benchmark, job.benchmarks)
                raise InvalidKeyError("benchmarks", f"{benchmark!r} is not under [benchmarks]. {suggestion}")
        for method in self.method:
            if method == STORED_METHOD:
                self._check_stored_keys(job)
            elif self.options and method in BUILTIN_METHODS:
                raise InvalidKeyError(
                    "options", f"{method} takes no options. Remove them, or move it to a separate table."
                )
        if self.options.get("stop") == "agreement":  # Its variant would equal that of a real `stop`.
            raise InvalidKeyError("options", 'Write stop = "agreement" beside method, not among the options.')
        if self.fork and self.initial_answer:
            raise InvalidKeyError("fork", "initial_answer also sets the starting state. Keep one of the two.")
        if self.stop and (self.fork or self.initial_answer):
            raise InvalidKeyError("stop", "Arms are compared at their last state, so they cannot stop early.")
        if self.prompts and not self.name:
            raise InvalidKeyError(
                "prompts",
                'An experiment with separate prompts needs a name. Add one, such as name = "terse".',
            )
        if self.prompts and not Path(self.prompts).is_dir():
            raise InvalidKeyError(
                "prompts", f"There is no directory {self.prompts}. Paths are relative to the job file."
            )

    def _check_single_state(self, method: str, *, is_vote: bool) -> None:
        """Raise InvalidKeyError if a key of this table needs more than the one state that `method` has."""
        if self.stop and not is_vote:
            raise InvalidKeyError(
                "stop",
                f"{method} has neither several states nor a vote here, so there is nothing to stop. "
                "Move it to a separate table without stop.",
            )
        if self.initial_answer:
            raise InvalidKeyError(
                "initial_answer", f"It replaces state 1, and {method} has no later state. Raise states."
            )

    def _check_stored_keys(self, job: Job) -> None:
        """Raise InvalidKeyError unless this table is valid for the method `stored`."""
        has_known_keys = {"run"} <= self.options.keys() <= {"run", "experiment"}
        if not (has_known_keys and all(isinstance(value, str) for value in self.options.values())):
            raise InvalidKeyError(
                "options",
                'stored needs a run directory, as in { run = "runs/old" }. The only other key is experiment.',
            )
        if self.fork or self.initial_answer or self.stop:
            raise InvalidKeyError(
                "method", "stored only copies trajectories. Remove fork, initial_answer and stop."
            )
        if len({model for model, _ in self.expand_model_settings(job)}) > 1:
            raise InvalidKeyError(
                "models",
                "stored would give each model setting the same answers. Name the one that wrote them.",
            )

    def _expand_model_setting(self, job: Job, name: str) -> list[str]:
        """Return one name per swept temperature, concentration or weights of the model or mix `name`.

        Each value gets a derived model or mix in `job`, named like `oss@t0.5`, `pair@c0.8` or `pair@w3-1`. A
        value that the setting already has keeps the plain name, and so shares its calls.
        """
        if name not in job.models and name not in job.mixes:
            suggestion = suggest_name(name, [*job.models, *job.mixes])
            raise InvalidKeyError("models", f"{name!r} is not under [models] or [mixes]. {suggestion}")
        if self.temperature and name not in job.models:
            raise InvalidKeyError(
                "temperature", f"{name!r} is a mix. Sweep the temperature of single models."
            )
        if self.concentration and name not in job.mixes:
            raise InvalidKeyError(
                "concentration", f"{name!r} is one model. Sweep the concentration of a mix."
            )
        if self.weights:
            names = [self._derive_weighted_mix(job, name, weights) for weights in self.weights]
        elif self.temperature:
            names = [_derive_model(job, name, temperature) for temperature in self.temperature]
        elif self.concentration:
            names = [_derive_concentrated_mix(job, name, value) for value in self.concentration]
        else:
            names = [name]
        return list(dict.fromkeys(names))

    def _derive_weighted_mix(self, job: Job, name: str, weights: tuple[float, ...]) -> str:
        """Add the mix `name` with `weights` to `job`, and return its name."""
        if name not in job.mixes:
            raise InvalidKeyError("weights", f"{name!r} is one model. Sweep the weights of a mix.")
        if self.concentration:
            raise InvalidKeyError("weights", "concentration also sets the weights. Keep one of the two.")
        mix = job.mixes[name]
        if len(weights) != len(mix.models) or not any(weights):
            raise InvalidKeyError(
                "weights",
                f"Each list needs {len(mix.models)} numbers, one per model of {name}, not all zero.",
            )
        if weights != mix.weights:
            name = f"{name}@w{'-'.join(f'{weight:g}' for weight in weights)}"
            job.mixes.setdefault(name, Mix(models=mix.models, weights=weights))
        return name


def _derive_model(job: Job, name: str, temperature: float) -> str:
    """Add the model `name` with `temperature` to `job`, and return its name."""
    model = job.models[name]
    if "temperature" in model.omit:
        raise InvalidKeyError(
            "temperature",
            f"models.{name}.omit lists temperature, so every point would send the same requests. "
            "Remove one of the two.",
        )
    if temperature != model.temperature:
        name = f"{name}@t{temperature:g}"
    job.models[name] = model.model_copy(update={"temperature": temperature})
    return name


def _derive_concentrated_mix(job: Job, name: str, concentration: float) -> str:
    """Add the mix `name` with `concentration` to `job`, and return its name."""
    mix = job.mixes[name]
    if mix.weights or mix.anneal or mix.policy or concentration != (mix.concentration or 0.0):
        name = f"{name}@c{concentration:g}"
        job.mixes.setdefault(name, Mix(models=mix.models, concentration=concentration))
    return name


def _find_column_names(method: str) -> tuple[str, ...]:
    """Return the problem columns that `method` reads. Raises InvalidKeyError if it cannot be loaded."""
    _load_method_class(method)
    if not plugins.is_custom(method):
        return ()
    return plugins.find_column_names(plugins.get_file_path(method), plugins.get_short_name(method))


def _load_method_class(method: str) -> type[Method]:
    try:
        return resolve_method_class(method)
    except InputError as error:
        raise InvalidKeyError("method", str(error)) from error


def _resolve_sizes(method: str, requested_sizes: dict[str, int | None]) -> dict[str, int]:
    """Return `requested_sizes`, with the defaults of `method` for those that are None."""
    default_sizes = _load_method_class(method).sizes
    for key, value in requested_sizes.items():
        if key not in default_sizes and value not in (None, 1):
            raise InvalidKeyError(
                key, f"{method} does not use {key}. Remove it, or move this method to a separate table."
            )
    sizes = {"states": 1, "population": 1}
    sizes |= {key: requested_sizes.get(key) or default for key, default in default_sizes.items()}
    if sizes.get("parents", 0) > sizes["population"]:
        raise InvalidKeyError(
            "parents",
            f"It is {sizes['parents']}, but a state holds only {sizes['population']} answers. "
            f"Set parents to {sizes['population']} or less, or raise population.",
        )
    return sizes
