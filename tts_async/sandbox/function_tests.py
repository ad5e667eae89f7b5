"""The two sandboxed sides of a function test: the candidate program, and the checker that calls it.

They exchange only built-in values through a socket. Any other object stays in the candidate, and a test
script gets a proxy for it. The candidate therefore cannot read an expected value, patch a test or supply its
own `__eq__`, and the verdict is the checker's exit code.
"""

import builtins
import importlib
import linecache
import marshal
import math
import operator
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, BinaryIO, NoReturn

TEST_FILE = "<test>"
INVALID_TEST_EXIT_CODE = 3  # The checker cannot run the test, whatever the candidate does.
_CHANNEL_DESCRIPTOR = 4
_LENGTH_BYTES = 8
_MARSHAL_VERSION = 4  # It writes a shared object once, so a result is no larger than in memory.
_MAX_SENT_ITEMS = 1_000_000
_CONTAINERS: tuple[Any, ...] = (list, tuple, set, frozenset)
_SCALARS: tuple[Any, ...] = (bool, int, float, complex, str, bytes)
# What a proxy can do to its object. Comparisons are excluded, so that the candidate never decides one.
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": operator.call,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str)},
}
_format_value = reprlib.Repr(maxlist=30, maxtuple=30, maxdict=20, maxstring=200, maxlong=100).repr


def _describe_object(value: object) -> tuple[object, ...]:
    """Return a stand-in for `value`, with its items. It is true, and unequal to real values."""
    items = _convert_to_builtin(list(value), _describe_object) if isinstance(value, Iterable) else []
    return ..., f"a {type(value).__name__} object", *items


def encode_value(value: Any, convert_object: Callable[[Any], object] = _describe_object) -> bytes:
    """Return `value` as bytes.

    An instance of a subclass becomes one of its built-in base class, and any other object becomes the result
    of `convert_object`.
    """
    try:
        if "numpy" not in sys.modules:  # marshal would write NumPy's values as raw buffers.
            return marshal.dumps(value, _MARSHAL_VERSION)
    except ValueError:
        pass
    return marshal.dumps(_convert_to_builtin(value, convert_object), _MARSHAL_VERSION)


def _convert_to_builtin(value: Any, convert_object: Callable[[Any], object]) -> Any:
    def convert_item(item: object) -> object:
        return _convert_to_builtin(item, convert_object)

    if value is None or type(value) in _SCALARS:
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return convert_item(value.tolist())
    if isinstance(value, dict):
        return {convert_item(key): convert_item(item) for key, item in value.items()}
    for base in (*_CONTAINERS, *_SCALARS):
        if isinstance(value, base):
            return base(map(convert_item, value) if base in _CONTAINERS else value)
    if type(value).__module__ in ("decimal", "fractions"):
        return int(value) if value == int(value) else float(value)
    return convert_object(value)


def _resolve_references(value: Any, resolve: Callable[[Any], object]) -> Any:
    """Return `value` with each reference, which is `(..., key)`, replaced by `resolve(key)`."""
    if type(value) is tuple and len(value) == 2 and value[0] is ...:
        return resolve(value[1])
    if type(value) is dict:
        return dict(
            zip(*(_resolve_references(list(part), resolve) for part in (value, value.values())), strict=True)
        )
    if type(value) in _CONTAINERS:
        return type(value)(_resolve_references(item, resolve) for item in value)
    return value


def _open_channel() -> tuple[BinaryIO, BinaryIO]:
    return os.fdopen(_CHANNEL_DESCRIPTOR, "rb"), os.fdopen(os.dup(_CHANNEL_DESCRIPTOR), "wb")


def _write_message(writer: BinaryIO, message: bytes) -> None:
    writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)


def _iter_messages(reader: BinaryIO) -> Iterator[bytes]:
    while header := reader.read(_LENGTH_BYTES):
        yield reader.read(int.from_bytes(header))


def _get_definition(namespace: dict[str, Any], name: str) -> Any:
    """Return `Solution().name` if the program has that method, or else its global `name`.

    The method comes first, because an import such as `itertools.count` may have the same name.
    """
    if "Solution" in namespace and hasattr(namespace["Solution"], name):
        return getattr(namespace["Solution"](), name)
    if name not in namespace:
        raise NameError(f"the program does not define {name}")
    return namespace[name]


def _encode_failure(error: Exception) -> bytes:
    """Return the response for a call that raised `error`: no result, its class name and its traceback."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__][-3:]
    return encode_value((None, type(error).__name__, "".join(report.format())))


def _condense_result(result: object) -> object:
    """Return `result`, or its length and hash if it is a list whose copies could exhaust the memory."""
    if type(result) is list and len(result) > _MAX_SENT_ITEMS:
        with suppress(TypeError):  # An item is not hashable.
            return ..., f"a list of {len(result):,} items with the hash {hash(tuple(result))}"
    return result


def _call_function(namespace: dict[str, Any], name: str, arguments: Any) -> bytes:
    """Return the encoded (result, exception name, traceback) of a call of `name`."""
    try:
        return encode_value((_condense_result(_get_definition(namespace, name)(*arguments)), None, None))
    except Exception as error:
        return _encode_failure(error)


def serve_calls(namespace: dict[str, Any]) -> NoReturn:
    """In the candidate: answer the checker's requests about the definitions in `namespace`, and exit.

    A request is a batch of calls from `check_calls`, or one operation from a `_Proxy`.
    """
    reader, writer = _open_channel()
    objects: dict[int, object] = {}  # Those that the checker has a proxy for, by id.

    def export_object(value: object) -> object:
        objects[id(value)] = value
        return ..., id(value)

    def get_object(key: int | str) -> object:
        return objects[key] if isinstance(key, int) else _get_definition(namespace, key)

    for request in _iter_messages(reader):
        name, arguments, keywords = marshal.loads(request)
        if name is not None:
            for argument_list in arguments:
                _write_message(writer, _call_function(namespace, name, argument_list))
        else:
            try:
                operation, *arguments = _resolve_references(arguments, get_object)
                result = _OPERATIONS[operation](*arguments, **_resolve_references(keywords, get_object))
                _write_message(writer, encode_value((result, None, None), export_object))
            except Exception as error:
                _write_message(writer, _encode_failure(error))
        writer.flush()
    os._exit(0)


class _Candidate:
    """The checker's connection to the candidate."""

    def __init__(self) -> None:
        reader, self._writer = _open_channel()
        self._responses = _iter_messages(reader)
        self._proxies: dict[int | str, _Proxy] = {}
        self.last_call: tuple[str, Iterable[object], object] | None = None  # Name, arguments and result.

    def send_request(self, request: bytes) -> None:
        _write_message(self._writer, request)
        self._writer.flush()

    def receive_response(self) -> bytes:
        return next(self._responses, b"") or _fail("The program ended before it returned a result.")

    def get_proxy(self, key: int | str) -> _Proxy:
        """Return the one proxy for `key`, so that `is` compares the candidate's objects."""
        return self._proxies.setdefault(key, _Proxy(self, key))

    def run_operation(self, operation: str, target: _Proxy, /, *arguments: object, **keywords: object) -> Any:
        """Return the result of `_OPERATIONS[operation]` on the object of `target`, in the candidate."""
        self.send_request(encode_value((None, (operation, target, *arguments), keywords), _export_argument))
        result, exception_name, details = marshal.loads(self.receive_response(), allow_code=False)
        result = _resolve_references(result, lambda key: self.get_proxy(int(key)))
        is_named_call = operation == "call" and isinstance(target._proxy_key, str) and not exception_name
        self.last_call = (str(target._proxy_key), arguments, result) if is_named_call else None
        if exception_name is None:
            return result
        # A test may expect a built-in exception. A stray StopIteration could silently end the test's loop.
        exception = getattr(builtins, exception_name, None)
        is_usable = exception in (ValueError, TypeError, KeyError, IndexError, ZeroDivisionError) or (
            (operation, exception) in [("next", StopIteration), ("getattr", AttributeError)]
        )
        raise (exception if exception and is_usable else RuntimeError)(details)


def _forward_operation(operation: str) -> Callable[..., Any]:
    def run_operation(self: _Proxy, /, *arguments: object, **keywords: object) -> Any:
        return self._proxy_candidate.run_operation(operation, self, *arguments, **keywords)

    return run_operation


class _Proxy:
    """An object in `candidate`. `key` is its global name or its id. A proxy equals only itself."""

    _proxy_candidate: _Candidate
    _proxy_key: int | str

    def __init__(self, candidate: _Candidate, key: int | str) -> None:
        vars(self).update(_proxy_candidate=candidate, _proxy_key=key)

    def __getattr__(self, name: str) -> Any:
        # Published tests use `math.isclose` without an import.
        if isinstance(self._proxy_key, str) and self._proxy_key in sys.stdlib_module_names:
            return getattr(importlib.import_module(self._proxy_key), name)
        return self._proxy_candidate.run_operation("getattr", self, name)

    def __repr__(self) -> str:
        return "<an object of the program>"

    __call__, __iter__, __next__, __len__, __bool__ = map(
        _forward_operation, ("call", "iter", "next", "len", "bool")
    )
    __getitem__, __setitem__, __setattr__, __str__ = map(
        _forward_operation, ("getitem", "setitem", "setattr", "str")
    )


def _export_argument(value: object) -> object:
    """Return the reference for the proxy `value`. End the checker for any other object."""
    if isinstance(value, _Proxy):
        return ..., value._proxy_key
    print(f"A test cannot pass a {type(value).__name__} object to the program.", flush=True)
    os._exit(INVALID_TEST_EXIT_CODE)


class _ForwardedNames(dict[str, object]):
    """Built-in names for a test script, in which any undefined name is a definition of `candidate`."""

    def __init__(self, candidate: _Candidate) -> None:
        super().__init__(vars(builtins))
        self._candidate = candidate

    def __missing__(self, name: str) -> _Proxy:
        return self._candidate.get_proxy(name)


def _fail(feedback: str) -> NoReturn:
    print(feedback, flush=True)
    os._exit(1)


def _format_call(name: str, arguments: Iterable[object]) -> str:
    return f"{name}({', '.join(map(_format_value, arguments))})"


@contextmanager
def _report_checker_memory_error() -> Iterator[None]:
    """End without a verdict if the checker itself runs out of memory, which is not the program's fault."""
    try:
        yield
    except MemoryError:
        print("The test ran out of memory. Raise memory_mb in the benchmark's limits.", flush=True)
        os._exit(INVALID_TEST_EXIT_CODE)


@_report_checker_memory_error()
def check_script(prelude: CodeType, script: CodeType, source: str, entry_point: str | None) -> None:
    """In the checker: run `script`, and then its `check(entry_point)` if it defines that function."""
    candidate = _Candidate()
    forwarded = _ForwardedNames(candidate)
    namespace: dict[str, Any] = {"__builtins__": forwarded, "__name__": "__main__"}
    exec(prelude, namespace)
    if entry_point:
        namespace[entry_point] = forwarded.__missing__(entry_point)
    try:
        exec(script, namespace)
        if entry_point and entry_point != "check" and "check" in namespace:
            namespace["check"](namespace[entry_point])
    except MemoryError:
        raise
    except Exception as error:
        linecache.cache[TEST_FILE] = (len(source), None, source.splitlines(keepends=True), TEST_FILE)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == TEST_FILE]
        outcome = str(error)
        if candidate.last_call:
            name, arguments, result = candidate.last_call
            outcome = f"{_format_call(name, arguments)} returned {_format_value(result)}"
        _fail(f"Failed: {frames[-1].line if frames else 'the test'}\n{outcome}")


def compute_reference(namespace: dict[str, Any], request: bytes) -> None:
    """In a reference solution's process: write the responses to `request` to the channel, as one value."""
    name, argument_lists, _ = marshal.loads(request)
    responses = [_call_function(namespace, name, arguments) for arguments in argument_lists]
    for response in responses:
        if (details := marshal.loads(response)[2]) is not None:
            sys.exit(details)
    with os.fdopen(_CHANNEL_DESCRIPTOR, "wb") as channel:
        marshal.dump(responses, channel)


@_report_checker_memory_error()
def check_calls(request: bytes, expected_responses: bytes, comparison: str, tolerance: float) -> None:
    """In the checker: send `request`, and compare each result with the expected one by `comparison`."""
    candidate = _Candidate()
    candidate.send_request(request)
    for index, expected_response in enumerate(marshal.loads(expected_responses)):
        if (response := candidate.receive_response()) == expected_response:
            continue
        result, exception_name, details = marshal.loads(response, allow_code=False)
        expected = _condense_result(marshal.loads(expected_response)[0])
        if exception_name or not (result == expected or _is_match(result, expected, comparison, tolerance)):
            name, argument_lists, _ = marshal.loads(request)
            outcome = f"returned {_format_value(result)}, but {_format_value(expected)} was expected."
            _fail(
                f"{_format_call(name, argument_lists[index])} {f'raised:\n{details}' if details else outcome}"
            )


def _is_match(result: Any, expected: Any, comparison: str, tolerance: float) -> bool:
    """Return whether `result` matches `expected`. `comparison` is "set", "bool", "json" or "exact"."""
    if comparison == "bool":
        return bool(result) == bool(expected)
    if comparison == "set" and isinstance(result, _CONTAINERS):
        if type(result) is tuple and result[:1] == (...,):  # An iterable, from `_describe_object`.
            result = result[2:]
        return all(item in expected for item in result) and all(item in result for item in expected)
    if isinstance(expected, list | tuple):
        is_same_type = isinstance(result, list | tuple if comparison == "json" else type(expected))
        return (
            is_same_type
            and len(result) == len(expected)
            and all(_is_match(*pair, comparison, tolerance) for pair in zip(result, expected, strict=True))
        )
    if isinstance(expected, float) and isinstance(result, int | float):
        is_nan = math.isnan(expected) and result != result
        return is_nan or math.isclose(result, expected, rel_tol=1e-7, abs_tol=tolerance)
    return bool(result == expected)
