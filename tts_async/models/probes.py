"""Checks of an endpoint before a run: free checks of its model list, and a few small test requests."""

import difflib
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tts_async.config.endpoint import Model
from tts_async.errors import InputError, TtsError
from tts_async.messages import Message
from tts_async.models.errors import ErrorCause, ProviderError, build_fatal_error
from tts_async.models.pool.calls import SHORT_PROMPT
from tts_async.models.pool.pool import Pool
from tts_async.models.pool.replica import Replica
from tts_async.models.providers.base import ModelInfo, limit_probe_tokens
from tts_async.models.types import CallFailed, Completion, FailedAttempt

OPEN_ENDED_PROMPT = "Invent six unrelated words, then begin a story that uses them."
_UNRELATED_TEXTS = ("The sum is 12.", "Rain fell on the harbour.")
# The number of responses to OPEN_ENDED_PROMPT that test sampling, and their `max_tokens`.
_SAMPLE_COUNT, _SAMPLE_TOKENS = 4, 48


class ProbeResult(NamedTuple):
    ok: bool
    message: str


async def check_model_listings(pool: Pool, models: Mapping[str, Model]) -> list[str]:
    """Check `models` against each replica's model list, at no cost, and return warnings.

    Raise InputError for a problem that would stop the run.
    """
    warnings = []
    for replica, listing in (await pool.fetch_listings()).items():
        if isinstance(listing, ProviderError):
            warnings.append(
                f"endpoints.{pool.name}: {replica.url} is down ({listing.message}). "
                "It will be used once it is up."
            )
            continue
        for name, model in models.items():
            warnings += _check_model(pool, replica, listing, f"models.{name}", model)
    warnings += _check_weights(pool, models)
    return list(dict.fromkeys(warnings + await _check_account(pool)))


def _check_model(
    pool: Pool, replica: Replica, listing: dict[str, ModelInfo], section: str, model: Model
) -> list[str]:
    """Return warnings about `model` on `replica`. `section` is the name of its table in the job."""
    url = replica.url
    dialect = replica.dialect
    warnings = []
    if model.hosts and not dialect.supports_hosts:
        raise InputError(
            f"{section}.hosts works only on OpenRouter.\n"
            f'Remove it, or set endpoints.{pool.name}.dialect = "openrouter" if {url} is a proxy for it.'
        )
    info = dialect.find_model(listing, model.name)
    for problem in dialect.find_ignored_settings(model, info):
        if model.guard:
            raise InputError(
                f"{section}.{pool.redact_message(problem)}\n"
                f"To resume a run that already has this setting, set {section}.guard = false."
            )
        warnings.append(f"{section}.{pool.redact_message(problem)}")
    if info is None and listing:
        similar = pool.redact_message(", ".join(_find_closest_names(model.name, listing)))
        message = f"{section}.name is {model.name}, which {url} does not list."
        if dialect.lists_every_model:
            raise InputError(f"{message}\nThe closest listed names are: {similar}")
        warnings.append(f"{message} It lists: {similar}")
    return warnings + _check_limits_and_price(model, info or ModelInfo(), section, url)


def _check_limits_and_price(model: Model, info: ModelInfo, section: str, url: str) -> list[str]:
    """Return warnings if the `max_tokens` or price of `model` conflict with `info`, which `url` lists.

    `section` is the name of the model's table in the job. Raise InputError if no prompt would fit.
    """
    warnings = []
    context_length = info.context_length or model.context_length
    if context_length and model.max_tokens and model.max_tokens >= context_length:
        raise InputError(
            f"{section}.max_tokens is {model.max_tokens}, but the context at {url} is {context_length} "
            "tokens, including the prompt.\nLower max_tokens, or serve the model with a longer context."
        )
    if info.max_output_tokens and (model.max_tokens or 0) > info.max_output_tokens:
        warnings.append(
            f"{section}.max_tokens exceeds the limit of {info.max_output_tokens} at the model's main host, "
            "so fewer hosts, or none, can serve it."
        )
    price = model.usd_per_million
    list_price = info.usd_per_million
    margin = model.price_margin
    if (
        price
        and list_price
        and (price.input * margin < list_price.input or price.output * margin < list_price.output)
    ):
        warnings.append(
            f"{section}.usd_per_million is below the list price "
            f"(input = {list_price.input:g}, output = {list_price.output:g})."
        )
    return warnings


def _find_closest_names(name: str, listing: Mapping[str, ModelInfo]) -> list[str]:
    """Return the names in `listing` that most resemble `name`, without variants such as NAME:batch."""
    names = [other for other in listing if ":" not in other or other.partition(":")[0] not in listing]
    return difflib.get_close_matches(name, names, 8, cutoff=0)


def _check_weights(pool: Pool, models: Mapping[str, Model]) -> list[str]:
    """Return warnings if replicas serve one name from different weights, or two names share weights.

    Only vLLM lists its weights.
    """
    warnings = []
    names_by_root: dict[str, set[str]] = {}
    for key, model in models.items():
        entries = (replica.listing.get(model.name) for replica in pool.replicas)
        roots = {info.root for info in entries if info and info.root}
        if len(roots) > 1:
            root_list = pool.redact_message(", ".join(sorted(roots)))
            warnings.append(
                f"models.{key}: the replicas serve {model.name} from different weights: {root_list}."
            )
        for root in roots:
            names_by_root.setdefault(root, set()).add(model.name)
    return warnings + [
        f"endpoints.{pool.name}: {' and '.join(sorted(names))} are one model, so mixing them has no effect."
        for names in names_by_root.values()
        if len(names) > 1
    ]


async def _check_account(pool: Pool) -> list[str]:
    """Return a warning if the account cannot be checked. Raise TtsError for a bad key or no credit."""
    replica = pool.replicas[0]
    try:
        await replica.dialect.check_account(replica)
    except ProviderError as error:
        error.message = pool.redact_message(error.message)
        if error.cause in (ErrorCause.BAD_KEY, ErrorCause.NO_CREDIT):
            raise build_fatal_error(
                pool.name, pool.endpoint, replica.url, model_name="", error=error
            ) from None
        return [f"endpoints.{pool.name}: the key's remaining credit could not be read ({error.message})."]
    return []


@dataclass
class _ProbeRequest:
    """A test request. It belongs to no run, so it has no budget to reserve or settle."""

    model: Model
    prompt: str = ""
    seed: int = 0
    affinity: int = 0
    priority: int = 0
    group: Hashable = 0
    tools: Sequence[Mapping[str, Any]] = ()

    def render_messages(self) -> list[Message]:
        system = [Message("system", self.model.system)] if self.model.system else []
        scored_reply = [Message("assistant", "4")] if self.model.reward_route else []
        return [*system, Message("user", self.prompt + self.model.prompt_suffix), *scored_reply]

    async def start_attempt(self) -> None:
        pass

    def record_response_id(self, response_id: str) -> None:
        pass

    def finish_attempt(self, outcome: FailedAttempt) -> None:
        pass


async def _probe_replicas(
    pool: Pool, model: Model, probe: Callable[[Pool], Awaitable[list[ProbeResult]]], output_name: str
) -> list[ProbeResult]:
    """Run `probe` on each replica of `pool`, and return its results with the model and URL prefixed.

    If a request fails, the result says that the replica returned no `output_name`.
    """
    # An outage is reported instead of awaited, except that loading a swapped model may be slow.
    timeouts = {"outage_seconds": 5, "timeout_seconds": min(pool.endpoint.timeout_seconds, 300)}
    settings = {"retries": 1} | ({} if pool.endpoint.swap else timeouts)
    all_results = []
    for replica in pool.replicas:
        try:
            async with pool.isolate_replica(replica, **settings) as replica_pool:
                results = await probe(replica_pool)
        except (CallFailed, TtsError) as error:
            results = [ProbeResult(False, f"returned no {output_name}: {error}")]
        all_results += [ProbeResult(ok, f"{model.name} at {replica.url} {text}") for ok, text in results]
    return all_results


async def probe_chat(pool: Pool, model: Model) -> list[ProbeResult]:
    """Test each replica: one question with the settings of `model`, then a few open-ended samples."""
    max_tokens = limit_probe_tokens(model, _SAMPLE_TOKENS)
    # At these settings, a server that samples at all will not repeat itself.
    sampling = {"temperature": max(model.temperature, 1.0), "top_p": 1.0} if model.temperature else {}
    sample_model = model.model_copy(update={"max_tokens": max_tokens} | sampling)
    sample_count = _SAMPLE_COUNT if model.temperature else 1

    async def probe(replica_pool: Pool) -> list[ProbeResult]:
        # A server may reject the real max_tokens, or accept it only when streaming.
        first = await replica_pool.chat(_ProbeRequest(model, SHORT_PROMPT))
        samples = [
            await replica_pool.chat(_ProbeRequest(sample_model, OPEN_ENDED_PROMPT, seed))
            for seed in range(1, sample_count + 1)
        ]
        results = [*_check_response(first), *_check_token_limit(samples, max_tokens)]
        return [*results, _check_sampling(samples)] if model.temperature else results

    return await _probe_replicas(pool, model, probe, "response")


def _check_response(response: Completion) -> Iterator[ProbeResult]:
    """Yield a result for the latency of `response`, and for each notable property of it."""
    yield ProbeResult(True, f"responded in {response.latency:.1f} s.")
    if changes := ", ".join(response.adaptations):
        yield ProbeResult(True, f"needs request changes that do not affect sampling: {changes}.")
    if settings := ", ".join(response.unset_settings):
        yield ProbeResult(True, f"may apply its default {settings}, which restricts sampling.")
    if not response.text.strip() and response.finish_reason != "length":
        fix = "Check the server's --reasoning-parser"
        if response.thinking:
            yield ProbeResult(False, f"returned only thinking and no answer. {fix}.")
        else:
            yield ProbeResult(False, f"returned an empty answer. {fix} and chat template.")
    if response.output_tokens is None:
        yield ProbeResult(True, "reports no token counts, so costs will be estimates.")


def _check_token_limit(samples: list[Completion], max_tokens: int) -> Iterator[ProbeResult]:
    """Yield a result for the first of `samples` that is clearly longer than `max_tokens`, if any."""
    tolerated_tokens = max_tokens + _SAMPLE_TOKENS
    for sample in samples:
        output_tokens = sample.output_tokens or 0
        if output_tokens - (sample.reasoning_tokens or 0) > tolerated_tokens:
            yield ProbeResult(False, "ignores max_tokens, so a budget cannot be enforced.")
            return
        if output_tokens > tolerated_tokens:
            yield ProbeResult(
                True, "does not count thinking towards max_tokens, so a call can exceed that limit."
            )
            return


def _check_sampling(samples: list[Completion]) -> ProbeResult:
    """Return a failure if `samples`, which had different seeds, all have the same text."""
    texts = {sample.thinking + sample.text for sample in samples}
    if texts == {""}:
        return ProbeResult(
            True, f"returned no text within {_SAMPLE_TOKENS} tokens, so sampling was not checked."
        )
    if len(texts) > 1:
        return ProbeResult(True, f"samples: {len(texts)} of {_SAMPLE_COUNT} responses are distinct.")
    return ProbeResult(
        False,
        f"ignores temperature: {_SAMPLE_COUNT} seeds gave the same response, which would create "
        "false attractors. Enable sampling on the server (do_sample in generation_config.json), and disable "
        "any response cache.",
    )


async def probe_reward_model(pool: Pool, model: Model) -> list[ProbeResult]:
    """Test that each replica returns a score."""

    async def probe(replica_pool: Pool) -> list[ProbeResult]:
        await replica_pool.chat(_ProbeRequest(model, "What is 2 + 2?"))
        return [ProbeResult(True, "returns scores.")]

    return await _probe_replicas(pool, model, probe, "score")


async def probe_embedder(pool: Pool, model: Model) -> list[ProbeResult]:
    """Test that each replica returns different vectors for two unrelated texts."""

    async def probe(replica_pool: Pool) -> list[ProbeResult]:
        # One text per request: a run does not need batches, because it splits those that fail.
        results = [await replica_pool.embed(_ProbeRequest(model), [text]) for text in _UNRELATED_TEXTS]
        first, second = (result.vectors[0] for result in results)
        if first == second:
            return [ProbeResult(False, "returns the same vector for unrelated texts. Use another model.")]
        return [ProbeResult(True, f"returns vectors of {len(first)} dimensions.")]

    return await _probe_replicas(pool, model, probe, "vectors")
