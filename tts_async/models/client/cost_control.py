"""The cost of each call: its worst case before it is sent, and its actual cost afterwards."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tts_async.config.endpoint import Model
from tts_async.config.job import Job
from tts_async.models.client.budget import TEMPLATE_TOKENS, compute_max_cost
from tts_async.models.client.endpoints import EndpointPools
from tts_async.models.providers.billing import CostBound
from tts_async.models.types import EventCallback, Usage

if TYPE_CHECKING:
    from tts_async.models.client.call import Call

# An unlisted server may not count reasoning against `max_tokens`. Its responses may be this much longer.
UNLISTED_TOKEN_FACTOR = 4
_OVERRUN_TOLERANCE = 1.02  # For rounding, and for the few tokens that some servers add to a response.
_OVERRUN_MARGIN = 2.0  # After an overrun, each call reserves this multiple of the overrun's cost.


class CostController:
    """The worst-case cost of the calls to the models of `job`, which is the amount that they reserve.

    An overrun is a call that costs more, because a price is too low or a server breaks its limit. Its model
    then reserves a multiple of the cost at `max_tokens`. `overrun_factors` are those of earlier sessions.
    """

    def __init__(
        self,
        job: Job,
        endpoints: EndpointPools,
        overrun_factors: Mapping[str, float],
        on_event: EventCallback,
    ) -> None:
        self._job, self._endpoints, self._on_event = job, endpoints, on_event
        self._overrun_factors = dict(overrun_factors)
        self.in_flight: dict[Call, None] = {}  # An ordered set, oldest first.

    def compute_worst_case(
        self, name: str, prompt_bytes: int, model: Model | None = None, *, is_chat: bool = True
    ) -> float:
        """Return the most USD that a prompt of `prompt_bytes` to the model `name` can cost.

        `model` is that model with a request's settings applied. Until the endpoint's pool is open, the result
        is only an estimate.
        """
        configured = self._job.models[name]
        model = model or configured
        if pool := self._endpoints.open_pools.get(model.endpoint):
            bounds = [
                widen_bound(bound, configured) if is_chat else bound._replace(output_tokens=0)
                for bound in pool.get_cost_bounds(model)
            ]
            usd = max(bound.compute_usd(model, prompt_bytes + TEMPLATE_TOKENS) for bound in bounds)
        else:
            output_tokens = (model.max_tokens or 0) if is_chat else 0
            usd = compute_max_cost(model, prompt_bytes, output_tokens)
        if factor := self._overrun_factors.get(name):
            return max(usd, factor * self._compute_nominal_cost(name, prompt_bytes, model))
        return usd

    def check_overrun(self, call: Call, usage: Usage, *, reserved_usd: float, cost: float) -> None:
        """If `cost` exceeds `reserved_usd`, make later calls to the model of `call` reserve more."""
        if cost <= _OVERRUN_TOLERANCE * reserved_usd:
            return
        name = call.request.model
        nominal_cost = self._compute_nominal_cost(name, call.prompt_bytes, call.model)
        factor = _OVERRUN_MARGIN * max(1.0, cost / nominal_cost)
        if factor > self._overrun_factors.get(name, 0.0):
            self._overrun_factors[name] = factor
            exceeds_limit = (usage.output_tokens or 0) > (call.model.max_tokens or 0)
            self._on_event("overrun", {"model": name, "times": factor, "past_cap": exceeds_limit})

    def _compute_nominal_cost(self, name: str, prompt_bytes: int, model: Model) -> float:
        """Return the cost of a response of `max_tokens`: the job's value or that of `model`, if higher."""
        max_tokens = max(self._job.models[name].max_tokens or 0, model.max_tokens or 0)
        return compute_max_cost(model, prompt_bytes, max_tokens)


def widen_bound(bound: CostBound, configured: Model) -> CostBound:
    """Return `bound`, with more output tokens if the server is unknown and so may exceed `max_tokens`.

    `configured` is the model as the job defines it, without a request's settings.
    """
    if not bound.is_assumed:
        return bound
    # A request's lower limit does not shorten reasoning that the limit does not cover.
    output_tokens = max(bound.output_tokens, configured.max_tokens or 0)
    return bound._replace(output_tokens=UNLISTED_TOKEN_FACTOR * output_tokens)
