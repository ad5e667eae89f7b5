"""The `[benchmarks.*]` tables."""

from dataclasses import asdict
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from tts_async import plugins
from tts_async.config.section import Section
from tts_async.sandbox.execution import Limits

# The default grader of each built-in benchmark.
_DEFAULT_GRADERS = {
    "imo_answerbench": "judge",
    "amo_bench": "amo",
    "reasoning_gym_games": "games",
    "reasoning_gym": "games",
    "arc_agi_1": "arc",
    **dict.fromkeys(("humaneval", "humaneval_plus", "mbpp_plus", "livecodebench"), "code"),
}
# Settings that apply only to a user's problem file.
_FILE_ONLY_KEYS = ("columns", "answer_is", "images", "shuffle_seed", "own_format")


class Benchmark(Section):
    """A benchmark's source of problems, the subset to use, and its grader."""

    path: str | None = None  # An hf:// URL, or a path that the loader has made absolute.
    builtin: str | None = None
    # Maps a field to its column. Options, wrong answers and context may span several, and "" means none.
    columns: dict[str, str | tuple[str, ...]] = Field(default_factory=dict)
    # How to interpret the answer column, if the file is ambiguous.
    answer_is: (
        Literal["letter", "text", "index_from_0", "index_from_1", "any_of", "all_of", "as_typed"] | None
    ) = None
    images: Literal["refuse", "skip", "ignore"] = "refuse"
    shuffle_seed: int = 0  # For options whose order in the file would reveal the answer.
    own_format: bool = False  # Whether the questions already specify the format of the final answer.
    by: tuple[str, ...] = ()  # Keys of `Problem.columns`. Results are also broken down by their values.
    expose_columns: tuple[str, ...] | None = None  # The keys of `Problem.columns` that methods may read.
    # A key of `Problem.columns`. Problems with equal values count as one observation in every interval.
    cluster_by: str | None = None
    # The next four settings are passed to the `reasoning_gym` generator.
    task: str | None = None
    size: int = Field(default=100, gt=0, le=100_000)
    seed: NonNegativeInt = 0
    options: dict[str, Any] = Field(default_factory=dict)
    ids: tuple[str, ...] | None = Field(default=None, min_length=1)
    sample: PositiveInt | None = None
    sample_seed: int = 0
    grader: str | None = None
    expose_grader: bool = False  # Whether methods may call the custom grader, as `turn.evaluate_answer`.
    limits: dict[str, PositiveInt | PositiveFloat] = Field(default_factory=dict)  # Of the sandbox.
    extractor: str | None = None  # A model that extracts the final answers that the grader's rules miss.
    judge: str | None = None
    judge_sees: Literal["final_answer", "whole_reply"] = "final_answer"
    audit_judge: str | None = None
    audit_sample: PositiveInt = 200

    @property
    def grader_name(self) -> str:
        """`grader` or its default: auto, math, choice, judge, amo, games, arc, code, or `file.py:name`."""
        return self.grader or _DEFAULT_GRADERS.get(self.builtin or "", "auto")

    @property
    def has_feedback(self) -> bool:
        """Whether a method may evaluate an answer, by public tests or by the grader."""
        return self.expose_grader or self.grader_name == "code"

    @field_validator("limits")
    @classmethod
    def _validate_limits(cls, limits: dict[str, float]) -> dict[str, float]:
        if unknown_names := limits.keys() - asdict(Limits()).keys():
            choices = ", ".join(asdict(Limits()))
            raise ValueError(f"There is no limit {min(unknown_names)}. Choose from {choices}.")
        return limits

    @property
    def grouping_columns(self) -> tuple[str, ...]:
        """The problem columns that the analysis reads: `by` and `cluster_by`."""
        return (*self.by, self.cluster_by) if self.cluster_by else self.by

    @field_validator("builtin")
    @classmethod
    def _validate_builtin(cls, builtin: str | None) -> str | None:
        if builtin is not None and builtin not in _DEFAULT_GRADERS:
            raise ValueError(
                f"There is no built-in {builtin!r}. Choose one of {', '.join(_DEFAULT_GRADERS)}."
            )
        return builtin

    @field_validator("by", "expose_columns", mode="before")
    @classmethod
    def _wrap_single_column(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    @field_validator("ids", mode="before")
    @classmethod
    def _convert_integer_ids(cls, ids: object) -> object:
        return [str(item) if type(item) is int else item for item in ids] if isinstance(ids, list) else ids

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if not self.path and not self.builtin:
            raise ValueError('Give path = "problems.jsonl", or a builtin such as "amo_bench".')
        changed_keys = self.model_dump(exclude_defaults=True).keys()
        file_keys = [key for key in _FILE_ONLY_KEYS if key in changed_keys]
        if self.builtin and file_keys:
            raise ValueError(f"{file_keys[0]} does not apply to a built-in benchmark. Remove it, or builtin.")
        if self.builtin != "reasoning_gym" and changed_keys & {"task", "size", "seed", "options"}:
            raise ValueError(
                'task, size, seed and options apply only to builtin = "reasoning_gym". '
                "To use a subset of the problems, set sample and sample_seed."
            )
        if self.builtin == "reasoning_gym" and (self.path or not self.task):
            raise ValueError('reasoning_gym generates its problems. Set a task such as "maze", and no path.')
        return self

    @model_validator(mode="after")
    def _validate_grader(self) -> Self:
        if self.grader_name == "judge" and not self.judge:
            raise ValueError(
                'A judge model grades this benchmark. Set judge to a name under [models], or grader = "math".'
            )
        if self.expose_grader and (self.judge or not plugins.is_custom(self.grader_name)):
            raise ValueError(
                "expose_grader needs your own grader function or class, without a judge. A built-in grader "
                "would reveal the gold answer or the hidden tests. Remove expose_grader."
            )
        if self.grader_name == "games" and _DEFAULT_GRADERS.get(self.builtin or "") != "games":
            raise ValueError("The games grader scores Reasoning Gym problems only. Choose another grader.")
        return self
