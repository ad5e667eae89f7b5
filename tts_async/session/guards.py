"""Guards that stop a run whose server would invalidate the results, and quarantine that server's responses.

A false alarm is costly too, so no rule may trigger on a model that is merely confident in its answer.
"""

import random
import re
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import combinations
from urllib.parse import urlsplit

import polars as pl
from anyio.abc import TaskGroup

from tts_async.config.endpoint import Model
from tts_async.errors import Halted, InputError, TtsError
from tts_async.graders.final_answer import extract_stated_answer
from tts_async.messages import Message
from tts_async.models.client.call import Call, Request
from tts_async.models.client.client import ResponseCallback
from tts_async.models.pool.pool import Pool
from tts_async.models.probes import OPEN_ENDED_PROMPT
from tts_async.models.providers.base import limit_probe_tokens
from tts_async.models.types import CallFailed, Completion, RequestAborted
from tts_async.session.compatibility import may_be_same_model
from tts_async.session.session import Session
from tts_async.store.manifest import ModelObservations, SuspectFilter
from tts_async.utils.tasks import open_task_group

# The rules for identical, empty and truncated responses. A `_STREAK` is the number of consecutive responses
# from one host that triggers the rule, and `_PROBLEMS` is the number of problems that they must span. The
# first two rules need fewer problems if the job has fewer. The initial streak applies to a host that has not
# returned any text yet.
_IDENTICAL_STREAK, _IDENTICAL_PROBLEMS = 12, 4
_EMPTY_STREAK, _INITIAL_EMPTY_STREAK, _EMPTY_PROBLEMS = 16, 6, 2
_TRUNCATED_STREAK, _TRUNCATED_PROBLEMS = 64, 8
# A model's sampling is monitored until this many responses have differed from an earlier response to the same
# prompt, or until this many prompts are tracked.
_SUFFICIENT_DIFFERING, _MAX_TRACKED_PROMPTS = 8, 4096
_REPEATS_BEFORE_PROBE = 5  # Repeated responses after which `_probe_sampling` tests for greedy decoding.
_PREFIX_LENGTH = 400  # The characters compared. With batching, even greedy responses diverge later on.
_PROBE_COUNT = 8
_MIN_PROBE_RESPONSES = 6  # With fewer non-empty responses, a probe is inconclusive.
_PROBE_MAX_TOKENS = 64
_MAX_SHORT_ANSWER_LENGTH, _MAX_NOTICE_LENGTH = 100, 400
# Only the wording distinguishes a server's error notice from a label that a model gives to every problem.
_NOTICE_PATTERN = re.compile(
    r"\b(busy|unavailable|overloaded|at capacity|try again|retry|rate.?limit\w*|too many requests|quota"
    r"|(server|upstream|internal) error|bad gateway|timed? ?out)\b",
    re.IGNORECASE,
)
_OVERLAP_SECONDS = 60  # Valid responses still arrive after a server has started to return invalid ones.

_HAS_TEXT = pl.col("text").str.strip_chars() != ""
_HAS_VARIED_TEXT = pl.col("text").str.head(_PREFIX_LENGTH).n_unique().over("prompt_crc") > 1


@dataclass(slots=True)
class _Streak:
    """The consecutive identical responses of one model at one host."""

    normalized_text: str = ""
    last_text: str = ""
    has_variants: bool = False  # The responses are identical only after their numbers are removed.
    repeat_count: int = 0
    truncated_count: int = 0
    problems: set[object] = field(default_factory=set)
    roles: set[str] = field(default_factory=set)
    has_answered: bool = False  # The host has returned a non-empty response.
    start_time: float = 0.0  # Unix time. It stays 0 unless the host answered before this streak.

    def start_new_text(self, normalized_text: str) -> None:
        """End the streak, because the host returned the different `normalized_text`."""
        self.normalized_text = normalized_text
        self.has_answered = self.has_answered or bool(normalized_text)
        if self.repeat_count:
            self.repeat_count = self.truncated_count = 0
            self.problems, self.roles = set(), set()
            self.has_variants = False

    def add_repeat(self, request: Request, completion: Completion) -> None:
        """Extend the streak with `completion`, which is the response to `request`."""
        if not self.repeat_count and self.has_answered:
            self.start_time = time.time() - _OVERLAP_SECONDS
        self.repeat_count += 1
        self.truncated_count += completion.finish_reason == "length"
        self.has_variants |= completion.text != self.last_text
        self.problems.add((request.position.get("benchmark"), request.position.get("problem")))
        self.roles.add(request.role)


@dataclass
class _SamplingStats:
    """How often a model's responses to the same prompt were identical."""

    prefixes: dict[int, str] = field(default_factory=dict)  # Of the first response, by prompt checksum.
    repeat_count: int = 0
    differing_count: int = 0


class Guards:
    """The checks on each generation response. `answer_roles` are the prompts whose response is an answer."""

    def __init__(
        self, session: Session, tasks: TaskGroup, answer_roles: Collection[str], problem_count: int
    ) -> None:
        self._session, self._tasks = session, tasks
        self._answer_roles, self._problem_count = answer_roles, problem_count
        self._models, self._manifest = session.job.models, session.run.manifest
        self._start_time = time.time()
        # By model, host, served model name and unset sampling settings.
        self._streaks: dict[tuple[str, str, str | None, tuple[str, ...]], _Streak] = {}
        self._sampling_stats = {name: _SamplingStats() for name, model in self._models.items() if model.guard}
        self._triggered: set[tuple[str, str]] = set()
        for name, observations in self._manifest.observed.items():
            # Observations no longer apply once all of a model's samples are dropped or quarantined.
            has_samples = session.client.totals.sum_usage(stage="generate", model=name).call_count
            if not has_samples and (observations.served or observations.unset):
                observations.served, observations.unset = {}, []
                session.save_manifest()

    def check_listings(self) -> None:
        """Detect changed or mismatched weights before any call, where a server lists them, as vLLM does."""
        for name in self._session.job.get_generation_models():
            model = self._models[name]
            if pool := self._session.client.endpoints.open_pools.get(model.endpoint):
                for host, weights in _get_listed_weights(pool, model).items():
                    self._check_served_model(name, host, weights)
                if message := describe_replica_mismatch(pool, name, model):
                    self._session.client.stop(InputError(message))

    def check_response(self, call: Call, completion: Completion) -> None:
        """Add `completion` to its host's streak and its model's sampling statistics, and check both."""
        request = call.request
        source = request.model, completion.host, completion.served_model, completion.unset_settings
        if (streak := self._streaks.get(source)) is None:
            self._record_observations(request.model, completion)
            streak = self._streaks[source] = _Streak()
        if completion.tool_calls:  # Its text is usually empty, and its arguments may repeat.
            return
        text = "" if completion.text.isspace() else completion.text
        if _is_error_notice(text):  # A notice may contain a request id or a retry delay.
            text = re.sub(r"\S*\d\S*", "0", text)
        if text != streak.normalized_text:
            streak.start_new_text(text)
        else:
            streak.add_repeat(request, completion)
            if call.model.guard and text:
                self._check_identical_streak(streak, call, completion)
            elif call.model.guard:
                self._check_empty_streak(streak, request.model, completion)
        streak.last_text = completion.text
        if self._sampling_stats and (stats := self._sampling_stats.get(request.model)):
            self._check_sampling(stats, call, completion)

    def _record_observations(self, name: str, completion: Completion) -> None:
        """Save what `completion` reveals about the model `name` in the manifest."""
        previous = self._manifest.observed.get(name, ModelObservations())
        observations = previous.model_copy(deep=True)
        host, served_model = completion.host, completion.served_model
        if served_model and self._check_served_model(name, host, served_model):
            observations.served[host] = served_model
        observations.unset = sorted({*observations.unset, *completion.unset_settings})
        if observations != previous:
            self._manifest.observed[name] = observations
            self._session.save_manifest()

    def _check_served_model(self, name: str, host: str, served_model: str) -> bool:
        """Return whether `served_model` matches the stored samples of `name`. If not, stop the run."""
        previous_model = self._find_conflicting_model(name, host, served_model)
        if previous_model is None or not self._models[name].guard:
            return True
        self._stop_run(
            SuspectFilter(
                drawn=name, since=self._start_time, equal={"host": host, "served_model": served_model}
            ),
            f"has changed: its stored samples are from {previous_model}, and {host} now serves "
            f"{served_model}.",
            "Serve the earlier model, or give this one a new name in the job.",
        )
        return False

    def _find_conflicting_model(self, name: str, host: str, served_model: str) -> str | None:
        """Return what served the stored samples of `name`, if it differs from `served_model` at `host`.

        Replicas may keep the same weights under different paths, so a known `host` is compared only with
        itself. For a new server, such as that of the next Slurm job, only the ends of the paths are compared.
        """
        known_models = self._manifest.observed.get(name, ModelObservations()).served  # By host.
        if host in known_models:
            return None if known_models[host] == served_model else known_models[host]
        urls = self._session.job.endpoints[self._models[name].endpoint].urls
        is_replica = any(urlsplit(url).netloc == host for url in urls)  # Otherwise a router chose the host.
        if is_replica and not any(may_be_same_model(served_model, known) for known in known_models.values()):
            return min(known_models.values(), default=None)
        return None

    def _check_identical_streak(self, streak: _Streak, call: Call, completion: Completion) -> None:
        """Stop the run if `streak` repeats the text of `completion` too often to be legitimate."""
        min_problem_count = max(2, min(_IDENTICAL_PROBLEMS, self._problem_count))
        if streak.repeat_count < _IDENTICAL_STREAK or len(streak.problems) < min_problem_count:
            return
        # A critic may give one critique of every answer, and a greedy model one answer to similar problems.
        is_critique = len(streak.roles) == 1 and call.request.role not in self._answer_roles
        is_greedy_answer = not _is_stochastic(call.model) and extract_stated_answer(streak.normalized_text)
        if not (is_critique or is_greedy_answer or _is_short_answer(streak.normalized_text)):
            since = max(self._start_time, streak.start_time) if streak.has_variants else None
            self._report_constant_text(call.request.model, completion, since)

    def _report_constant_text(self, name: str, completion: Completion, since: float | None = None) -> None:
        """Stop the run, and flag the responses of the model `name` that have the text of `completion`.

        Responses that differ in a number, such as a request id, cannot be matched by text. For those, pass
        the Unix time `since` to flag all of the host's responses from then on.
        """
        equal = {"host": completion.host} if since else {"text": completion.text}
        self._stop_run(
            SuspectFilter(drawn=name, since=since or 0, equal=equal),
            f"returns the same text for every question at {completion.host}: {completion.text[:200]!r}",
            "Check that server and any gateway in front of it. The same command resumes the run.",
            Halted,
        )

    def _check_empty_streak(self, streak: _Streak, name: str, completion: Completion) -> None:
        """Stop the run if the model `name` has too many empty responses in `streak`."""
        finished_count = streak.repeat_count - streak.truncated_count
        if finished_count < (_EMPTY_STREAK if streak.has_answered else _INITIAL_EMPTY_STREAK):
            self._check_truncated_streak(streak, name)
        elif len(streak.problems) >= min(_EMPTY_PROBLEMS, self._problem_count):
            since = streak.start_time or self._find_onset_time(name, _HAS_TEXT)
            detail = "Each response ended within its reasoning. " if completion.thinking else ""
            self._stop_run(
                SuspectFilter(drawn=name, since=since, equal={"host": completion.host, "text": ""}),
                f"returns only empty answers at {completion.host}.",
                f"{detail}This happens when the server's reasoning parser does not match the model. Start "
                "the server with the correct --reasoning-parser, or with none.",
            )

    def _check_truncated_streak(self, streak: _Streak, name: str) -> None:
        """Stop the run if `streak` has many truncated responses, and the model `name` has never answered.

        Truncated responses are slowest and arrive together, so a streak of them alone proves nothing.
        """
        is_long = streak.repeat_count >= _TRUNCATED_STREAK and len(streak.problems) >= _TRUNCATED_PROBLEMS
        if streak.has_answered or not is_long:
            return
        answered_earlier = bool(self._find_onset_time(name, _HAS_TEXT))
        answered_elsewhere = any(
            other.has_answered for (model, *_), other in self._streaks.items() if model == name
        )
        streak.has_answered = answered_earlier or answered_elsewhere
        if not streak.has_answered:
            self._stop_run(
                SuspectFilter(drawn=name, since=0),
                f"returns only empty answers: {streak.repeat_count} responses were truncated during "
                "their reasoning.",
                "Raise its max_tokens or lower its reasoning_effort. If it is not a reasoning model, "
                "start the server without --reasoning-parser.",
            )

    def _check_sampling(self, stats: _SamplingStats, call: Call, completion: Completion) -> None:
        """Update `stats` with `completion`, and probe the model if its responses keep repeating."""
        if not _is_stochastic(call.model):
            return
        if not (prefix := (completion.thinking or completion.text)[:_PREFIX_LENGTH]):
            return
        if (first_prefix := stats.prefixes.get(call.prompt_checksum)) is None:
            stats.prefixes[call.prompt_checksum] = prefix
        elif first_prefix != prefix:
            stats.differing_count += 1
        elif not _is_short_answer(prefix):
            stats.repeat_count += 1
        # At least 80% of the responses that could be compared were repeats.
        is_suspicious = stats.repeat_count >= max(_REPEATS_BEFORE_PROBE, 4 * stats.differing_count)
        has_enough_data = (
            stats.differing_count >= _SUFFICIENT_DIFFERING or len(stats.prefixes) >= _MAX_TRACKED_PROMPTS
        )
        if is_suspicious or has_enough_data:  # The model is no longer monitored.
            del self._sampling_stats[call.request.model]
        if is_suspicious:
            self._tasks.start_soon(self._probe_sampling, call.request.model, completion)

    async def _probe_sampling(self, name: str, repeated: Completion) -> None:
        """Detect greedy decoding: send `OPEN_ENDED_PROMPT` with several seeds and count distinct responses.

        A model that samples may repeat its answer to an easy problem, but not its response to that prompt.
        """
        max_tokens = self._models[name].max_tokens or _PROBE_MAX_TOKENS
        probe_tokens = limit_probe_tokens(self._models[name], _PROBE_MAX_TOKENS)
        prefixes = await self._sample_probe_responses(name, probe_tokens)
        if not all(prefixes) and max_tokens > probe_tokens:  # Hidden reasoning used all the tokens.
            prefixes = await self._sample_probe_responses(name, max_tokens)
        if len(prefixes := list(filter(None, prefixes))) < _MIN_PROBE_RESPONSES:
            return
        if set(prefixes) == {repeated.text[:_PREFIX_LENGTH]}:
            self._report_constant_text(name, repeated)
        # Even a greedy server returns a few variants, because caching and batching change the rounding.
        elif len(set(prefixes)) <= len(prefixes) // 2:
            self._stop_run(
                SuspectFilter(drawn=name, since=self._find_onset_time(name, _HAS_VARIED_TEXT)),
                "ignores temperature: different seeds give the same response, even to an open-ended prompt "
                f"({max(prefixes, key=prefixes.count)[:80]!r}). That would create false attractors and "
                "invalidate the independent samples.",
                "Enable sampling in the server (do_sample in generation_config.json), and disable any "
                "response cache.",
            )

    async def _sample_probe_responses(self, name: str, max_tokens: int) -> list[str]:
        """Return the prefixes of the responses of `name` to `OPEN_ENDED_PROMPT`, omitting failed calls."""
        model = self._models[name]
        prefixes = []
        settings = {"max_tokens": max_tokens, "temperature": max(1.0, model.temperature), "top_p": 1.0}

        async def send_probe() -> None:
            request = Request(
                key=random.SystemRandom().getrandbits(63),
                stage="probe",
                role="probe",
                model=name,
                messages=lambda: [Message("user", OPEN_ENDED_PROMPT)],
                settings=settings,
                priority=-(1 << 62),  # Ahead of every generation call.
            )
            with suppress(CallFailed, RequestAborted):
                reply = await self._session.client.chat(request)
                prefixes.append((reply.thinking + reply.text)[:_PREFIX_LENGTH])

        async with open_task_group() as tasks:
            for _ in range(_PROBE_COUNT):
                tasks.start_soon(send_probe)
        return prefixes

    def _find_onset_time(self, name: str, is_valid: pl.Expr) -> float:
        """Return the Unix time from which the responses of the model `name` are suspect.

        That is this session's start if an earlier response satisfies `is_valid`. Otherwise it is 0, which
        covers all responses.
        """
        is_earlier = pl.col("time") < self._start_time
        calls = self._session.run.calls().filter(is_earlier, stage="generate", drawn=name)
        any_valid = calls.select("prompt_crc", "text").head(_MAX_TRACKED_PROMPTS).select(is_valid.any())
        return self._start_time if any_valid.collect(engine="streaming").item() else 0.0

    def _stop_run(
        self, suspect: SuspectFilter, symptom: str, fix: str, error_type: type[TtsError] = InputError
    ) -> None:
        """Flag the responses that match `suspect`, and stop the client with an `error_type`."""
        if (key := (suspect.drawn, str(suspect.equal))) in self._triggered:
            return
        self._triggered.add(key)
        # Save the filter first, so that a kill cannot leave the flagged responses in the run.
        self._manifest.suspects.append(suspect)
        self._session.save_manifest()
        self._session.client.stop(error_type(_format_guard_message(suspect.drawn, symptom, fix)))


def _format_guard_message(name: str, symptom: str, fix: str) -> str:
    return f"models.{name} {symptom}\n{fix} If this is intended, set models.{name}.guard = false."


def _get_listed_weights(pool: Pool, model: Model) -> dict[str, str]:
    """Return the path of the weights of `model` at each host in `pool` that lists one."""
    listings = {replica.host: replica.listing.get(model.name) for replica in pool.replicas}
    return {host: pool.redact_name(info.root) for host, info in listings.items() if info and info.root}


def describe_replica_mismatch(pool: Pool, name: str, model: Model) -> str | None:
    """Return an error message if the replicas in `pool` list different weights for `model`."""
    weights_by_host = _get_listed_weights(pool, model)
    if not model.guard or all(may_be_same_model(*pair) for pair in combinations(weights_by_host.values(), 2)):
        return None
    replicas = ", ".join(f"{weights} at {host}" for host, weights in weights_by_host.items())
    return _format_guard_message(
        name,
        f"has replicas with different weights, whose samples would be pooled: {replicas}.",
        "Serve the same model on all of them, or give each model a separate name.",
    )


@asynccontextmanager
async def guard_responses(
    session: Session, answer_roles: Collection[str], problem_count: int
) -> AsyncIterator[ResponseCallback]:
    """Yield the callback that checks each generation response, and quarantine the flagged ones on exit."""
    try:
        async with open_task_group() as tasks:
            guards = Guards(session, tasks, answer_roles, problem_count)
            guards.check_listings()
            yield guards.check_response
    finally:
        if session.run.manifest.suspects and not session.writer.sync_error:
            session.quarantine_responses()


def _is_stochastic(model: Model) -> bool:
    """Return whether the sampling settings of `model` should make its responses vary."""
    return model.temperature >= 0.5 and model.top_p >= 0.5 and model.extra_body.get("top_k") != 1


def _is_short_answer(text: str) -> bool:
    """Return whether `text` is a bare answer, which a working model may repeat word for word."""
    if len(text) > _MAX_SHORT_ANSWER_LENGTH or _is_error_notice(text):
        return False
    return len(text.split()) <= 2 or "=" in text or bool(extract_stated_answer(text))


def _is_error_notice(text: str) -> bool:
    """Return whether `text` looks like an error message that a server sent in place of a reply."""
    return len(text) <= _MAX_NOTICE_LENGTH and "\\boxed" not in text and bool(_NOTICE_PATTERN.search(text))
