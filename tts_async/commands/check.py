"""The `check` command: probe a job's servers and models before it is run."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tts_async.commands.preview import preview_problems
from tts_async.config.job import Job, get_base_setting
from tts_async.errors import InputError, TtsError
from tts_async.models.client.client import open_client
from tts_async.models.client.endpoints import EndpointPools
from tts_async.models.pool.continuation import check_prefill_support
from tts_async.models.probes import probe_chat, probe_embedder, probe_reward_model
from tts_async.pipeline.generation.dry_run import prepare_experiments
from tts_async.pipeline.generation.estimates import CHARACTERS_PER_TOKEN
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.preflight import describe_missing_libraries
from tts_async.pipeline.runner import get_default_run_directory
from tts_async.session.guards import describe_replica_mismatch
from tts_async.session.inputs import JobInputs, read_inputs
from tts_async.utils.tasks import open_task_group
from tts_async.utils.text import format_count


class CheckResult(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    subject: str  # The name of a benchmark or a model.
    message: str


async def check_job(job: Job, on_preview: Callable[[str], object] = lambda block: None) -> list[CheckResult]:
    """Load the benchmarks of `job`, probe each of its models, and return the results.

    `on_preview` receives the preview of each benchmark's first problem before any server is contacted.
    """
    if missing_libraries := describe_missing_libraries(job, get_default_run_directory(job)):
        raise InputError("\n".join(missing_libraries))
    inputs = read_inputs(job)
    job, experiments = await prepare_experiments(inputs.job, inputs.prompts, inputs.problems)
    for block in await preview_problems(inputs, experiments):
        on_preview(block)
    benchmark_results = [
        CheckResult("ok", name, format_count(len(problems), "problem"))
        for name, problems in inputs.problems.items()
    ]
    # The points of a temperature sweep are the same model on the same server, so probe only the first.
    first_names: dict[str, str] = {}
    for name in job.get_used_models():
        first_names.setdefault(get_base_setting(name), name)
    model_names = list(first_names.values())
    model_results: dict[str, list[CheckResult]] = {}

    async def record_results(name: str) -> None:
        model_results[name] = await _check_model(client.endpoints, inputs, experiments, name)

    async with open_client(job) as client, open_task_group() as tasks:
        for name in model_names:
            tasks.start_soon(record_results, name)
    return benchmark_results + [result for name in model_names for result in model_results[name]]


async def _check_model(
    endpoints: EndpointPools, inputs: JobInputs, experiments: list[PreparedExperiment], name: str
) -> list[CheckResult]:
    """Check that the model `name` is served, fits its prompts and passes its probe calls.

    A TtsError is returned as a failed check, not raised.
    """
    job = inputs.job
    model = job.models[name]
    try:
        # A provider may ignore the temperature of any point of a sweep, and checking that is free.
        points = [
            point for point in job.get_used_models() if get_base_setting(point) == get_base_setting(name)
        ]
        results = [CheckResult("warn", name, warning) for warning in await endpoints.check_models(points)]
        pool = await endpoints.get_pool(model.endpoint)
        model_info = (await pool.list_models()).get(model.name)
        if name in job.get_generation_models():
            if mismatch := describe_replica_mismatch(pool, name, model):
                results.append(CheckResult("FAIL", name, mismatch))
            if model_info and model_info.context_length:
                results.append(_check_context_length(inputs, experiments, name, model_info.context_length))
        if any(name in prepared.prefilled_models for prepared in experiments):
            await check_prefill_support(pool.replicas, model)
        if name == job.analysis.embedder:
            probes = await probe_embedder(pool, model)
        elif model.reward_route:
            probes = await probe_reward_model(pool, model)
        else:
            probes = await probe_chat(pool, model)
        return results + [
            CheckResult("ok" if passed else "FAIL", name, message) for passed, message in probes
        ]
    except TtsError as error:
        return [CheckResult("FAIL", name, str(error))]


def _check_context_length(
    inputs: JobInputs, experiments: list[PreparedExperiment], name: str, context_length: int
) -> CheckResult:
    """Check that the prompts and replies of the model `name` fit in `context_length` tokens.

    Fail if the longest question and one reply do not fit. Warn if a prompt overflows only when the earlier
    replies that it quotes are long.
    """
    job = inputs.job
    max_tokens = job.models[name].max_tokens or 0
    # The length of the longest prompt, without and with the earlier replies that it quotes.
    question_tokens = worst_case_tokens = 0.0
    for prepared in experiments:
        if name in prepared.mixer.models:
            problems = inputs.problems[prepared.experiment.benchmark]
            question_length = max(len(problem.question) for problem in problems)
            reply_tokens = max(job.models[member].max_tokens or 0 for member in prepared.mixer.models)
            for call in (*prepared.start_calls, *prepared.advance_calls):
                tokens = (call.character_count + call.question_count * question_length) / CHARACTERS_PER_TOKEN
                question_tokens = max(question_tokens, tokens)
                worst_case_tokens = max(worst_case_tokens, tokens + call.reply_count * reply_tokens)
    if question_tokens + max_tokens > context_length:
        return CheckResult(
            "FAIL",
            name,
            f"The longest question (about {question_tokens:,.0f} tokens) and max_tokens exceed the context "
            f"length of {context_length:,}. Lower max_tokens, or raise the server's context length.",
        )
    message = (
        f"The longest prompt and reply can take {worst_case_tokens + max_tokens:,.0f} tokens, and the "
        f"context length is {context_length:,}."
    )
    if worst_case_tokens + max_tokens <= context_length:
        return CheckResult("ok", name, message)
    return CheckResult(
        "warn", name, f"{message} A prompt overflows only if the replies that it quotes approach max_tokens."
    )
