"""The `--endpoint` option: run a job's experiments on the models that the given servers list."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from pydantic import ValidationError

from tts_async.config.endpoint import Endpoint, Model
from tts_async.config.job import Job, Mix
from tts_async.config.validation import describe_validation_error
from tts_async.errors import InputError
from tts_async.models.errors import AuthenticationError, ProviderError
from tts_async.models.pool.pool import Pool
from tts_async.models.providers.base import ModelInfo
from tts_async.utils.hashing import stable_hash
from tts_async.utils.redaction import redact_url

MAX_MODELS = 8
# vLLM runs up to 1,024 requests by default. If it reports its queue, the pool keeps that queue short.
_CONCURRENCY_WITH_QUEUE_METRICS = 1280
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")  # A Hugging Face repository id: owner/name.
_NON_CHAT_MODEL = re.compile(r"embed|minilm|rerank|whisper|(^|[/-])(bge|e5|gte)-", re.IGNORECASE)


async def bind_job_to_servers(job: Job, urls: Sequence[str], notify: Callable[[str], None]) -> Job:
    """Return `job` with its generating model replaced by the chat models that the servers at `urls` list.

    `job` must have exactly one generating model, whose settings are copied to each listed model. The first
    listed model becomes the primary. `notify` receives messages for the user.
    """
    if len(job.get_generation_models()) != 1:
        raise InputError(
            f"{job.file} has several generating models, so --endpoint cannot tell which one to replace. "
            "Set `urls` under [endpoints] in the job, or use jobs/vllm.toml."
        )
    placeholder_name = job.get_generation_models()[0]
    template = job.models[placeholder_name]
    settings = job.endpoints[template.endpoint].model_dump(exclude={"serve", "urls"})
    api_key_variable = settings["api_key_env"]
    if not os.environ.get(api_key_variable or ""):
        settings["api_key_env"] = None

    listings: dict[str, dict[str, ModelInfo]] = {}
    concurrency_by_url: dict[str, int] = {}
    for url in dict.fromkeys(_normalize_url(url.strip()) for url in urls if url.strip()):
        listings[url], has_queue_metrics = await _list_chat_models(settings, url, api_key_variable)
        concurrency_by_url[url] = (
            _CONCURRENCY_WITH_QUEUE_METRICS if has_queue_metrics else settings["max_concurrency"]
        )
    urls_by_model: dict[str, list[str]] = {}
    context_lengths: list[int] = []
    for url, name, model_info in _deduplicate_models(listings, notify):
        urls_by_model.setdefault(name, []).append(url)
        if model_info.context_length:
            context_lengths.append(model_info.context_length)
    if not 0 < len(urls_by_model) <= MAX_MODELS:
        raise InputError(
            f"The servers list {len(urls_by_model)} chat models, but --endpoint supports 1 to {MAX_MODELS}. "
            "Name the models in a job file instead. `tts-async init` writes one."
        )

    # The longest prompt contains a question and two replies of any model, and a third reply must fit.
    # Each of these four gets a quarter of the smallest context length.
    max_tokens = min([template.max_tokens or 0, *(length // 4 for length in context_lengths)])
    notify(f"Models: {', '.join(urls_by_model)}; replies of up to {max_tokens:,} tokens.")
    endpoint_names: dict[tuple[str, ...], str] = {}
    endpoints, models = {}, {}
    for name, alias in _create_aliases(list(urls_by_model)).items():
        # Models that are served at the same URLs share an endpoint, whose replicas are those URLs.
        replicas = tuple(urls_by_model[name])
        endpoint = endpoint_names.setdefault(replicas, f"server{len(endpoint_names) + 1}")
        if "max_concurrency" not in job.endpoints[template.endpoint].model_fields_set:
            settings["max_concurrency"] = sum(concurrency_by_url[url] for url in replicas)
        endpoints[endpoint] = _build_endpoint(settings, replicas)
        models[alias] = template.model_copy(
            update={"name": name, "endpoint": endpoint, "max_tokens": max_tokens}
        )
    if len(models) == 1:
        notify("With one model, mixing is skipped. To compare a mix, add a second server after a comma.")
    return _replace_models(job, placeholder_name, endpoints, models)


def _deduplicate_models(
    listings: dict[str, dict[str, ModelInfo]], notify: Callable[[str], None]
) -> Iterator[tuple[str, str, ModelInfo]]:
    """Yield the URL, name and info of each distinct model in `listings`.

    vLLM lists a model once per served name, always with the same `root`. The name that the most servers list
    is kept. A Hugging Face repository that an earlier server lists under another name is skipped.
    """
    server_counts = Counter(name for listing in listings.values() for name in listing)
    names_by_preference = [name for name, _ in server_counts.most_common()]
    first_name_by_root: dict[str, str] = {}
    for url, listing in listings.items():
        name_by_root: dict[str, str] = {}
        for name in names_by_preference:
            if name in listing:
                name_by_root.setdefault(listing[name].root or name, name)
        for name, model_info in listing.items():
            if name not in name_by_root.values():
                continue
            # Only a repository id identifies the weights. A path such as /model can differ between servers.
            root = model_info.root
            first = first_name_by_root.setdefault(root, name) if _HUB_REPOSITORY.fullmatch(root) else name
            if first != name:
                notify(
                    f"Skipped {name} at {redact_url(url)}, which is the same model as {first}. To use that "
                    f"server as a replica, serve the model as {first}."
                )
            else:
                yield url, name, model_info


def _replace_models(
    job: Job, placeholder_name: str, endpoints: dict[str, Endpoint], models: dict[str, Model]
) -> Job:
    """Return `job` with the first of `models` in place of `placeholder_name`, and all of them in each mix.

    `placeholder_name` is the job's only generating model. If `models` has just one entry, the mixes and their
    experiments are removed. The job is named after `models`.
    """
    primary = next(iter(models))
    can_mix = len(models) > 1
    mixes = {
        key: Mix(models=tuple(models), **mix.model_dump(exclude={"models", "weights"}))
        for key, mix in job.mixes.items()
        if can_mix
    }
    experiments = []
    for experiment in job.experiments:
        if experiment.model == placeholder_name:
            experiments.append(experiment.model_copy(update={"model": primary}))
        elif can_mix:
            experiments.append(experiment)
    name = "+".join(models)
    return job.model_copy(
        update={
            "name": name if len(name) <= 100 else f"{name[:80]}-{stable_hash(name):x}",
            "file": None,  # The job file alone no longer describes this run.
            "endpoints": job.endpoints | endpoints,
            "models": {key: job.models[key] for key in job.get_evaluation_models()} | models,
            "mixes": mixes,
            "experiments": tuple(experiments),
        }
    )


async def _list_chat_models(
    settings: dict[str, object], url: str, api_key_variable: str | None
) -> tuple[dict[str, ModelInfo], bool]:
    """Return the chat models of the server at `url`, and whether it reports queue metrics.

    `api_key_variable` is the job's `api_key_env`, which the error message names if the server requires a key.
    """
    endpoint = _build_endpoint(settings, [url])
    try:
        async with Pool("server", endpoint, endpoint.urls) as pool:
            (listing,) = (await pool.fetch_listings()).values()
            has_queue_metrics = endpoint.adaptive and await pool.replicas[0].has_queue_metrics()
    except AuthenticationError:
        if api_key_variable and not endpoint.api_key_env:
            raise InputError(
                f"{redact_url(url)} requires an API key.\nRun: export {api_key_variable}=<your key>"
            ) from None
        raise
    # Continuing without this server would remove a model from the mix, and so start a different run.
    if isinstance(listing, ProviderError):
        raise InputError(
            f"{redact_url(url)} is not ready ({listing.message}).\nTry again when it is running."
        )
    chat_models = {name: info for name, info in listing.items() if not _NON_CHAT_MODEL.search(name)}
    if not chat_models:
        raise InputError(f"{redact_url(url)} lists no chat models.\nCheck the URL. Most end in /v1.")
    return chat_models, has_queue_metrics


def _build_endpoint(settings: dict[str, object], urls: Sequence[str]) -> Endpoint:
    try:
        return Endpoint.model_validate(settings | {"urls": urls})
    except ValidationError as error:
        raise InputError(f"--endpoint: {describe_validation_error(error, Endpoint)[1]}") from None


def _normalize_url(url: str) -> str:
    """Add the default scheme and path to `url`, so that `gpu:8000` becomes `http://gpu:8000/v1`."""
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    return url if url.count("/") > 2 else f"{url}/v1"


def _create_aliases(names: list[str]) -> dict[str, str]:
    """Return a short, unique alias for each of `names`.

    The aliases form the run directory's name, so path separators and other unsafe characters are removed. An
    alias that is empty, repeated or "mix" gets a numeric suffix.
    """
    short_names = [
        re.sub(r"[^\w.-]+", "-", name.rstrip("/").rpartition("/")[2]).strip(".-")[:60] for name in names
    ]
    return {
        name: alias if alias not in ("", "mix") and short_names.count(alias) == 1 else f"{alias}-{number}"
        for number, (name, alias) in enumerate(zip(names, short_names, strict=True), 1)
    }
