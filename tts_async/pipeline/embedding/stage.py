"""The `embed` stage, which writes a row of `embedded` for every answer that the analysis will cluster."""

import polars as pl
from anyio import to_thread

from tts_async.config.extras import uses_minilm
from tts_async.config.job import Job
from tts_async.pipeline.embedding.embedder import Embedder
from tts_async.pipeline.embedding.local import LocalEmbedder
from tts_async.pipeline.embedding.minilm import ensure_downloaded
from tts_async.pipeline.embedding.remote import RemoteEmbedder
from tts_async.pipeline.embedding.selection import ITEM_COLUMNS, select_answers
from tts_async.pipeline.embedding.texts import MAX_SUMMARY_ATTEMPTS, Summarizer, iter_reply_inputs
from tts_async.pipeline.embedding.vectors import filter_stored_vectors, store_vectors
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput
from tts_async.utils.hashing import stable_hash


def prepare_embedder(job: Job) -> None:
    """Download the local model if `job` needs it, so that a failure occurs before any generation."""
    if uses_minilm(job):
        ensure_downloaded()


def has_unembedded_answers(session: Session) -> bool:
    _, pending = _split_valid_and_pending(session)
    return not pending.is_empty()


class EmbedStage:
    """The stage that summarises and embeds the answers that have no up-to-date vector."""

    name = "embed"
    tables = ("vectors",)
    outputs = ("embedded.parquet",)

    def compute_fingerprint(self, session: Session) -> object:
        settings = session.job.analysis
        tables = ["answers", "ends", "plan", "vectors"]
        if _build_embedder(session).uses_final_answer:
            tables.append("grades")
        return (
            (settings.group_by, settings.seed, settings.stability_problems),
            [experiment.label for experiment in session.job.experiments if experiment.independent],
            compute_recipe_hash(session),
            session.run.compute_fingerprint(*tables),
        )

    async def run(self, session: Session) -> list[MissingOutput]:
        if session.job.analysis.group_by != "embedding":
            return []
        summarizer, embedder = _build_summarizer(session), _build_embedder(session)
        valid_rows, pending = await to_thread.run_sync(_split_valid_and_pending, session)
        items = pending.filter("ready")
        if items.is_empty():
            new_rows = valid_rows.select(*ITEM_COLUMNS, "vector_key").clear()
        elif summarizer:
            new_rows = await _summarize_and_embed(session, summarizer, embedder, items)
        else:
            new_rows = await store_vectors(
                session, embedder, iter_reply_inputs(session.run, items), items.height
            )
        new_rows = new_rows.join(items.select(*ITEM_COLUMNS, "basis"), on=ITEM_COLUMNS, maintain_order="left")
        rows = pl.concat([valid_rows, new_rows]).with_columns(recipe=pl.lit(compute_recipe_hash(session)))
        await to_thread.run_sync(session.writer.replace_table, "embedded", rows)

        missing_count = pending.height - new_rows.height
        session.log.info("embedded", reused=valid_rows.height, new=new_rows.height, missing=missing_count)
        exhausted_count = summarizer.exhausted_count if summarizer else 0
        missing = []
        if retryable_count := missing_count - exhausted_count:
            message = (
                f"{retryable_count:,} answers have no vector yet, so their groups are not searched for "
                "attractors."
            )
            # The grade stage already reports the answers that only wait for their grade.
            ungraded_count = pending.height - items.height
            missing.append(MissingOutput(message, fails_run=retryable_count > ungraded_count))
        if exhausted_count:
            message = (
                f"{exhausted_count:,} answers got an empty summary {MAX_SUMMARY_ATTEMPTS} times, so their "
                "groups are not searched for attractors. "
                f"Raise models.{session.job.analysis.summarizer}.max_tokens, or lower its effort."
            )
            missing.append(MissingOutput(message, fails_run=False))
        return missing


def _build_summarizer(session: Session) -> Summarizer | None:
    model = session.job.analysis.summarizer
    return Summarizer(session, model) if model else None


def _build_embedder(session: Session) -> Embedder:
    settings = session.job.analysis
    return RemoteEmbedder(session, settings.embedder) if settings.embedder else LocalEmbedder(settings)


def compute_recipe_hash(session: Session) -> int:
    """Return a hash of the summariser, the embedder and their settings, stored as the column `recipe`."""
    summarizer = _build_summarizer(session)
    return stable_hash(summarizer and summarizer.identity, _build_embedder(session).identity)


def _split_valid_and_pending(session: Session) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of `embedded` that are still valid, and the items that need a new row.

    An item is one answer under one analysis seed. Its `basis` is a hash of its text and, if the embedder uses
    it, of its final answer. A stored row is valid while that and the `recipe` are unchanged. The column
    `ready` is false for an item that cannot be embedded until it is graded.
    """
    # With a budget, work group by group, so that an exhausted budget leaves complete groups.
    items = select_answers(session.run, session.job, by_group=session.job.budget_usd is not None)
    imported_rows = items.drop_nulls("given_vector").select(
        *ITEM_COLUMNS, vector_key="given_vector", basis=pl.lit(0, pl.Int64)
    )
    items = items.filter(pl.col("given_vector").is_null()).drop("given_vector")
    items = items.with_columns(basis=pl.col("checksum").fill_null(0))
    if _build_embedder(session).uses_final_answer:
        items = _join_final_answers(session, items)
    else:
        items = items.with_columns(final=pl.lit(None, pl.String), ready=True)
    stored_rows = session.run.open_table("embedded").read().filter(recipe=compute_recipe_hash(session))
    current = items.select(*ITEM_COLUMNS, "ready", current_basis="basis")
    stored_rows = stored_rows.join(current, on=ITEM_COLUMNS, maintain_order="left")
    # Rows of run format 1 have no basis and are assumed to be valid.
    is_valid = (pl.col("basis") == pl.col("current_basis")).fill_null(True) | ~pl.col("ready")
    basis = pl.when("ready").then("current_basis").otherwise("basis")
    valid_rows = filter_stored_vectors(
        session, stored_rows.filter(is_valid).select(*ITEM_COLUMNS, "vector_key", basis.alias("basis"))
    )
    return pl.concat([imported_rows, valid_rows]), _exclude_embedded(items, valid_rows)


def _join_final_answers(session: Session, items: pl.DataFrame) -> pl.DataFrame:
    """Return `items` with their final answers, which also enter `basis`.

    An item is `ready` once grading has found its final answer, or found that it has none.
    """
    grades = session.run.open_table("grades").read().select("key", "final", "outcome")
    items = items.join(grades, on="key", how="left", maintain_order="left")
    finals = items["final"].drop_nulls().unique()
    hashes = pl.Series(map(stable_hash, finals), dtype=pl.Int64)
    final_hash = pl.col("final").replace_strict(finals, hashes, default=0, return_dtype=pl.Int64)
    return items.with_columns(
        basis=pl.col("basis") ^ final_hash,
        ready=pl.col("final").is_not_null() | (pl.col("outcome").fill_null("pending") != "pending"),
    ).drop("outcome")


async def _summarize_and_embed(
    session: Session, summarizer: Summarizer, embedder: Embedder, items: pl.DataFrame
) -> pl.DataFrame:
    """Summarise and embed `items`, and return their new rows of `embedded`.

    One round usually suffices. Further rounds replace empty summaries and use up a tight budget: a summary is
    useless without its vector, so each round spends at most half of the remaining budget on summaries.
    """
    budget, rows_by_round = session.client.budget, []
    should_hold_funds = budget.limit_usd is not None and isinstance(embedder, RemoteEmbedder)
    while True:
        refusal_count, empty_count = budget.refusal_count, summarizer.empty_count
        with budget.hold_funds(budget.remaining_usd / 2 if should_hold_funds else 0.0):
            await session.client.chat_all(summarizer.iter_requests(items))
        was_limited_by_hold = should_hold_funds and budget.refusal_count > refusal_count
        session.progress.set_remaining_calls({})
        new_rows = await store_vectors(session, embedder, summarizer.iter_inputs(items), items.height)
        rows_by_round.append(new_rows)
        items = await to_thread.run_sync(_exclude_embedded, items, new_rows)
        needs_another_round = was_limited_by_hold or summarizer.empty_count > empty_count
        if items.is_empty() or session.interrupted or embedder.stopped or not needs_another_round:
            return pl.concat(rows_by_round)
        if was_limited_by_hold and new_rows.is_empty():  # The hold prevented all progress.
            should_hold_funds = False


def _exclude_embedded(items: pl.DataFrame, embedded_rows: pl.DataFrame) -> pl.DataFrame:
    return items.join(embedded_rows, on=ITEM_COLUMNS, how="anti", maintain_order="left")
