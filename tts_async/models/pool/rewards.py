"""Requests to a reward model on one of vLLM's pooling routes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tts_async.config.endpoint import Model
from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.pool.replica import Replica
from tts_async.models.responses import as_dict, get_first_dict
from tts_async.models.types import Completion

_RESULT_FIELDS = {"classify": "probs", "pooling": "data", "score": "score"}  # By route.


async def fetch_reward(replica: Replica, model: Model, messages: Sequence[Mapping[str, Any]]) -> Completion:
    """Return a completion whose text is the score of the last of `messages`. Raises ProviderError."""
    route = model.reward_route
    assert route is not None
    inputs: dict[str, Any] = {"messages": messages}
    if route == "score":
        query = "\n\n".join(message["content"] for message in messages[:-1])
        inputs = {"queries": query, "documents": messages[-1]["content"]}
    body = {"model": model.name, **inputs, **model.extra_body}
    response = as_dict(await replica.post_page(f"/{route}", body, from_root=True))
    if response.get("error"):
        raise replica.dialect.parse_error(200, response)
    result = Completion(text="")
    replica.dialect.read_usage(as_dict(response.get("usage")), response, result)
    result.output_tokens = 0
    output = get_first_dict(response.get("data")).get(_RESULT_FIELDS[route])
    result.text = repr(_parse_reward(output, route, result))
    return result


def _parse_reward(output: Any, route: str, usage: Completion) -> float:
    """Return the score in the `output` of `route`: a number, or the probability of the second of two classes.

    Raise ProviderError, with the billed `usage`, if there is none.
    """
    values = output if isinstance(output, list) else [output]
    if values and isinstance(values[-1], list):  # One row per token or step, of which the last counts.
        values = values[-1]
    if len(values) > 2:
        message = (
            f"/{route} returned {len(values)} values, but a reward is one value or the probabilities of two "
            "classes. Check the model's name and reward_route."
        )
        raise ProviderError(ErrorCause.BAD_SETTING, message, maybe_billed=True, usage=usage)
    score = values[-1] if values else None
    if not (isinstance(score, int | float) and abs(score) < 1e300):
        raise ProviderError(
            ErrorCause.BAD_REPLY, f"/{route} returned no finite score.", maybe_billed=True, usage=usage
        )
    return float(score)
