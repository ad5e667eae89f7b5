"""Scoring a reply with a reward model."""

from typing import TYPE_CHECKING

from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.pipeline.generation.chat import Chat

if TYPE_CHECKING:
    from tts_async.pipeline.generation.turn import MethodTurn


async def score_reply(turn: MethodTurn, reply: Reply, model: str, call_index: int, key: int) -> float:
    """Return the score that `model` gives to `reply` as an answer to the problem of `turn`.

    The call is stored like a chat call, with the score as its text.
    """
    trajectory = turn.trajectory
    if not ((settings := trajectory.prepared.models.get(model)) and settings.reward_route):
        raise InputError(
            f'turn.score_reply: {model!r} is not a reward model. Set reward_route = "classify", "pooling" or '
            f'"score" under [models.{model}].'
        )
    trajectory.prepared.named_models[model] = None
    messages = [*trajectory.history, Message("user", turn.question), Message("assistant", str(reply))]
    request = turn.build_request("reward", model, {}, call_index, key)
    return float((await turn.send_request(request, Chat(lambda: messages, turn.list_quotes()))).text)
