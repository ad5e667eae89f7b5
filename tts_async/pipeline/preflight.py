"""Checks that detect what would stop a later stage, before an earlier stage spends time and money."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from anyio import to_thread

from tts_async.config.extras import GAMES, RAY, describe_missing_features, get_features, require_features
from tts_async.config.job import Job
from tts_async.errors import InputError, TtsError
from tts_async.models.types import RequestAborted
from tts_async.session.session import Session
from tts_async.store.run import Run


def describe_missing_libraries(job: Job, run_directory: Path) -> list[str]:
    """Return an error message for each library that a full run of `job` in `run_directory` would lack."""
    # A job that names no local embedder keeps that of its stored run. InputError means that there is no run.
    with suppress(InputError):
        embedder = job.analysis.local_embedder or Run(run_directory).manifest.job.analysis.local_embedder
        analysis = job.analysis.model_copy(update={"local_embedder": embedder})
        job = job.model_copy(update={"analysis": analysis})
    return describe_missing_features(get_features(job))


async def require_libraries(
    session: Session, job: Job | None, later_stages: Collection[str], *, uses_ray: bool, offline: bool
) -> None:
    """Raise InputError if a library is missing for generating `job`, if given, or for `later_stages`.

    If `offline` is true, nothing will be embedded.
    """
    features = [RAY] if uses_ray and "analyze" in later_stages else []
    later_features = get_features(session.job, later_stages)
    if job and not session.progress.has_every_answer:
        require_features(*get_features(job, ["generate"]), *later_features, *features)
        return
    # All answers are stored. Grading may need its library again, but stored vectors need no embedder.
    if GAMES in later_features:
        features.append(GAMES)
    embed_features = get_features(session.job, ["embed"]) if "embed" in later_stages and not offline else []
    if describe_missing_features(embed_features):
        from tts_async.pipeline.embedding.stage import has_unembedded_answers

        if await to_thread.run_sync(has_unembedded_answers, session):
            features += embed_features
    require_features(*features)


async def prepare_models(job: Job, later_stages: Collection[str], session: Session) -> None:
    """Download the embedder, and check the models that generating `job` and `later_stages` will call."""
    if "embed" in later_stages:
        from tts_async.pipeline.embedding.stage import prepare_embedder

        await to_thread.run_sync(prepare_embedder, session.job, abandon_on_cancel=True)
    try:
        models = job.get_used_models() if later_stages else job.get_generation_models()
        for warning in await session.client.endpoints.check_models(models):
            session.progress.show_message(warning)
    except RequestAborted:
        pass
    except TtsError as error:
        session.client.stop(error)
