"""Tools: typed Python functions that a model may call."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from anyio import to_thread
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from tts_async.errors import InputError, TtsError
from tts_async.methods.method import ToolLike
from tts_async.models.types import CallFailed, RequestAborted
from tts_async.sandbox.execution import check_sandbox, run_code_async

_VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


class Tool:
    """A function with the OpenAI `definition` that its signature and docstring give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name: str = getattr(function, "__name__", "")
        if not (inspect.isroutine(function) and _VALID_NAME.fullmatch(self.name)):
            raise InputError(
                f"turn.using: tools: {self.name or type(function).__name__} is not a named function. "
                "Define each tool with def, and give it an ASCII name of up to 64 characters."
            )
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, function))
            parameters = self._adapter.json_schema()
        except PydanticUserError, NameError:
            parameters = {}
        if parameters.get("type") != "object":
            raise InputError(
                f"turn.using: tools: the parameters of {self.name} have no JSON schema. Use named "
                "parameters with types such as str, int, float, bool, list, dict or Literal."
            )
        description = inspect.getdoc(function) or ""
        self.definition = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }
        self._is_async = inspect.iscoroutinefunction(function)

    async def execute(self, arguments: str) -> str:
        """Call the function with the JSON `arguments`, and return its result or its error as text."""
        try:
            if self._is_async:
                result = await self._adapter.validate_json(arguments)
            else:
                result = await to_thread.run_sync(
                    self._adapter.validate_json, arguments, abandon_on_cancel=True
                )
            return result if isinstance(result, str) else to_json(result, fallback=str).decode()
        except TtsError, CallFailed, RequestAborted:  # The model did not cause these.
            raise
        except ValidationError as error:
            causes = (
                f"{'.'.join(map(str, item['loc'])) or 'arguments'}: {item['msg']}" for item in error.errors()
            )
            return f"Error: {'; '.join(causes)}"
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"


@lru_cache
def _create_python_tool(**limits: float) -> Callable[..., Any]:
    """Return the function of the "python" tool, which runs a program in the sandbox under `limits`."""

    async def python(code: str) -> str:
        """Run a Python program and return its output. Print the results. Nothing persists between calls."""
        execution = await run_code_async(code, "", **limits)
        output = execution.stdout + execution.stderr
        if execution.exceeded_limit:
            return f"{output}\nError: the program exceeded its limit {execution.exceeded_limit}."
        return output or f"The program printed nothing, and its exit code is {execution.exit_code}."

    return python


_build_tool = lru_cache(maxsize=256)(Tool)  # Building a schema takes longer than sending a request.


def build_tools(tools: Sequence[ToolLike], limits: Mapping[str, float]) -> dict[str, Tool]:
    """Return `tools` by name. The string "python" selects the sandbox, with `limits`. Raises InputError."""
    if not isinstance(tools, list | tuple) or not all(callable(tool) or tool == "python" for tool in tools):
        raise InputError('turn.using: tools must be a list of functions. It may also contain "python".')
    if "python" in tools:
        check_sandbox()  # The dry run gets here, but calls no tool.
    built = (_build_tool(_create_python_tool(**limits) if isinstance(tool, str) else tool) for tool in tools)
    tools_by_name = {tool.name: tool for tool in built}
    if len(tools_by_name) < len(tools):
        raise InputError("turn.using: two tools have the same name. Rename one of them.")
    return tools_by_name
