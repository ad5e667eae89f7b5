"""Looks up methods by the names that jobs use."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol

from tts_async import plugins
from tts_async.errors import InputError
from tts_async.methods.feedback import BestOfN, SelfDebug
from tts_async.methods.method import Method
from tts_async.methods.reasoning_cache import ReasoningCache
from tts_async.methods.rsa import RecursiveSelfAggregation
from tts_async.methods.sampling import Direct, Parallel
from tts_async.methods.self_refine import SelfRefine
from tts_async.methods.stored import STORED_METHOD, Stored
from tts_async.methods.tree_of_thoughts import TreeOfThoughts

BUILTIN_METHODS: dict[str, type[Method]] = {
    "direct": Direct,
    "parallel": Parallel,
    "self_refine": SelfRefine,
    "self_debug": SelfDebug,
    "best_of_n": BestOfN,
    "reasoning_cache": ReasoningCache,
    "rsa": RecursiveSelfAggregation,
    "tree_of_thoughts": TreeOfThoughts,
    STORED_METHOD: Stored,
}


class MethodConfig(Protocol):
    """The part of an `Experiment` that `build_method` reads."""

    @property
    def method(self) -> str: ...
    @property
    def population(self) -> int: ...
    @property
    def parents(self) -> int | None: ...
    @property
    def options(self) -> Mapping[str, Any]: ...


def resolve_method_class(reference: str) -> type[Method]:
    """Return the built-in or custom `Method` subclass that `reference` names, or raise InputError."""
    method_class = plugins.resolve_reference(reference, BUILTIN_METHODS, "method")
    is_method = inspect.isclass(method_class) and issubclass(method_class, Method)
    if not is_method or inspect.isabstract(method_class):
        raise InputError(f"{reference} is not a method. Subclass tts_async.Method and define `advance`.")
    if plugins.is_custom(reference) and plugins.get_short_name(reference) in BUILTIN_METHODS:
        raise InputError(f"{reference} has the name of a built-in method. Rename the class.")
    return method_class


def build_method(experiment: MethodConfig) -> Method:
    """Instantiate the method of `experiment`.

    Loading a job validates its methods, so an unknown name belongs to an imported run. It gets `Direct`.
    """
    is_known = experiment.method in BUILTIN_METHODS or plugins.is_custom(experiment.method)
    method_class = resolve_method_class(experiment.method) if is_known else Direct
    return method_class(experiment.population, experiment.parents or 1, experiment.options)
