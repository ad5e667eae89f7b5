"""The tests of a code problem, as they are stored in `Problem.details`."""

import base64
import io
import json
import pickle
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Self

import orjson

from tts_async.datasets.problem import Problem

_PREFIX = '{"code_tests":'


@dataclass(frozen=True)
class Suite:
    """Tests in one of three forms: a `script`, `cases`, or `inputs` with a `reference`."""

    script: str | None = None  # Python assertions.
    cases: str | None = None  # Inputs and outputs, as `parse_cases` reads them.
    inputs: str | None = None  # A JSON list of argument lists.
    reference: str | None = None  # A solution whose results for `inputs` are the expected ones.
    examples: str = ""  # Assertions that show the types of the arguments, and how results are compared.
    tolerance: float = 1e-6  # For floating-point results.


@dataclass(frozen=True)
class CodeTests:
    """A problem's tests. A correct program passes all of them, and a method may see only `public` ones."""

    public: list[Suite]
    hidden: list[Suite]
    entry_point: str | None = None  # The function that is tested. Without one, `cases` use stdin and stdout.
    prelude: str = ""  # Code that runs before the program, such as the imports in its question.
    limits: dict[str, Any] = field(default_factory=dict)  # The benchmark's overrides of the sandbox's limits.

    def to_details(self) -> str:
        return orjson.dumps({"code_tests": asdict(self)}).decode()

    @classmethod
    def from_details(cls, details: str) -> Self:
        fields = orjson.loads(details)["code_tests"]
        suites = {key: [Suite(**suite) for suite in fields[key]] for key in ("public", "hidden")}
        return cls(**fields | suites)


def has_code_tests(problem: Problem) -> bool:
    return (problem.details or "").startswith(_PREFIX)


class _StringUnpickler(pickle.Unpickler):
    """An unpickler that refuses every global, so that it can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"the compressed tests refer to {module}.{name}")


def parse_cases(text: str) -> list[tuple[str, str]]:
    """Return the (input, output) pairs in `text`, which is JSON or LiveCodeBench's compressed form of it."""
    if not text.lstrip().startswith("["):
        text = _StringUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()
    return [(_to_text(case["input"]), _to_text(case["output"])) for case in json.loads(text)]


def _to_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
