"""Steps: function calls whose results are journalled, so that a resume does not run them again."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from tts_async.methods.method import Reply
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.branches import ROOT_ID, Branch, current_branch
from tts_async.pipeline.generation.recorded_turn import RecordedTurn
from tts_async.utils.hashing import derive_key, is_derived_key, remove_exponent_signs, stable_hash

if TYPE_CHECKING:
    from tts_async.pipeline.generation.turn import MethodTurn


class _StepContent(NamedTuple):
    """The values from which the key of a step is derived."""

    trajectory_key: int
    step: int
    slot: int
    name: str
    arguments_json: str


def journal_step(
    turn: MethodTurn,
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[object],
    *,
    placeholder: object = None,
) -> Awaitable[Any]:
    """Return an awaitable for the result of `function(*arguments)`, decoded from its stored JSON.

    `name` and `arguments` identify the step within `turn`. A dry run does not call `function`: it returns
    `placeholder`, or without one an object that supports most operations.
    """
    content = _StepContent(turn.trajectory.key, turn.step, turn.slot, name, _encode_json(arguments).decode())
    branch = turn.get_branch()
    count = branch.count_event(content)
    if branch.id == ROOT_ID:
        key = stable_hash(*content, count)
    else:  # Equal steps of all branches share their high bits, by which a resume recognises them.
        key = derive_key(stable_hash(*content, 1), branch.id, count)
    return _run_step(turn, Branch(key, branch), content, function, arguments, placeholder)


async def _run_step(
    turn: MethodTurn,
    branch: Branch,
    content: _StepContent,
    function: Callable[..., Any],
    arguments: Sequence[object],
    placeholder: object,
) -> Any:
    """Return the stored result of a step, or else run `function` and store its result.

    The function runs as `branch`, whose id is the step's key, because a resume skips whatever it does.
    """
    key = branch.id
    result = None
    if recorded := turn.recorded:
        result = await _claim_step_result(recorded, key, content)
        while key in recorded.steps:  # A new result needs an unused key.
            key = derive_key(stable_hash(*content, 1), key)
    if result is None:
        try:
            with current_branch.set(branch):
                value, seconds = await turn.trajectory.backend.run_step(function, arguments)
            if seconds is None:  # A dry run.
                return value if placeholder is None else placeholder
            result = _encode_json(value).decode()
            row = {"key": key, **turn.position, "name": content.name, "result": result, "seconds": seconds}
            turn.trajectory.backend.store_row("steps", row)
        except RequestAborted:
            turn.dependency_failed = True
            raise
    return orjson.loads(result)  # A new result is decoded too, so that a resume sees identical values.


async def _claim_step_result(recorded: RecordedTurn, key: int, content: _StepContent) -> str | None:
    """Return the result stored under `key`, or else an unclaimed result of a step with equal `content`."""
    if key in recorded.steps and recorded.claim_key(key):
        return recorded.steps[key]
    # The keys that the root branch could have given to this step. Other branches derive from the first.
    root_keys = [
        stable_hash(*variant, count)
        for variant in _list_content_variants(content)
        for count in range(1, len(recorded.steps) + 2)
    ]
    orphan_key = await recorded.claim_orphan(
        [key for key in recorded.steps if key in root_keys or is_derived_key(key, root_keys[0])]
    )
    return None if orphan_key is None else recorded.steps[orphan_key]


def _list_content_variants(content: _StepContent) -> list[_StepContent]:
    """Return `content`, followed by the forms that it had under older Python or orjson versions."""
    # Python 3.11 put the enclosing comprehension in the `__qualname__` of a lambda.
    scopes = ("", "<listcomp>.", "<dictcomp>.", "<setcomp>.")
    names = dict.fromkeys(content.name.replace("<lambda>", f"{scope}<lambda>") for scope in scopes)
    texts = dict.fromkeys([content.arguments_json, remove_exponent_signs(content.arguments_json)])
    return [content._replace(name=name, arguments_json=text) for name in names for text in texts]


def _encode_json(value: object) -> bytes:
    """Serialize the arguments or the result of a step. A `Reply` is serialized as its text."""

    def encode_reply(unsupported: object) -> str:
        if not isinstance(unsupported, Reply):
            raise TypeError
        return unsupported.text

    options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_SERIALIZE_NUMPY
    try:
        return orjson.dumps(value, encode_reply, options)
    except TypeError as error:
        raise TypeError(
            f"the arguments and result of turn.once must be JSON values or replies: {error}"
        ) from None
