"""What a run is doing or why it ended, in the words that the terminal and the viewer both show."""

import time
from collections.abc import Iterator

from tts_async.store.status import Status
from tts_async.utils.text import format_count, format_duration, format_usd

# How to describe each state of a model's rate limiter.
_LIMITER_PHRASES = {
    **dict.fromkeys(("searching", "paced"), "limits the rate of"),
    "capped": "limits the concurrency of",
    "shut": "rejects every call to",
}


def describe_state(status: Status) -> str:
    """Return a live run's stage, or how the run ended, such as "generate", "interrupted" or "complete"."""
    if status["state"] == "running":
        return "stopping" if status.get("stopping") else status["stage"] or "running"
    return str(status["ending"]["cause"] if status.get("ending") else status["state"])


def list_delays(status: Status) -> list[str]:
    """Return a line for each server, rate limit or budget that a live run is waiting for."""
    if status["state"] != "running":
        return []
    return [*_describe_endpoint_delays(status), *_describe_budget_delay(status)]


def list_errors(status: Status) -> list[str]:
    """Return an example of each kind of failed call, then why the run ended and how to resume it."""
    message = status["ending"]["message"] if status.get("ending") else ""
    failures = [
        f"{format_count(failure['calls'], 'call')} failed with {cause}. Example: {failure['example'][:200]}"
        for cause, failure in status["failures"].items()
        if f"failed with {cause}" not in message
    ]
    return [*failures, message] if message else failures


def _describe_endpoint_delays(status: Status) -> Iterator[str]:
    """Yield a line for each outage, rate limit and model swap of a live run."""
    for name, pool in status["endpoints"].items():
        for outage in pool.get("outages", ()):
            yield (
                f"Endpoint {name} ({', '.join(outage['urls'])}) has not served {outage['model']} since "
                f"{time.strftime('%H:%M:%S', time.localtime(outage['since']))}: {outage['reason'][:200]} "
                f"Waiting up to {format_duration(max(0, outage['gives_up_at'] - time.time()))} more."
            )
        if pool["replicas_down"] and not pool.get("outages"):
            replica_count = pool["replicas_down"] + pool["replicas_up"]
            urls = ", ".join(pool.get("urls_down", ()))
            yield f"Endpoint {name}: {pool['replicas_down']} of {replica_count} replicas down ({urls})"
        for model, limiter_state in pool.get("limits", {}).items():
            if limiter_state in _LIMITER_PHRASES and pool["waiting"]:
                per_minute = pool["paced_per_minute"].get(model)
                rate = f" ({per_minute:,.0f} per minute)" if per_minute and limiter_state != "shut" else ""
                waiting = format_count(pool["waiting"], "call")
                yield f"Endpoint {name} {_LIMITER_PHRASES[limiter_state]} {model}{rate}; {waiting} waiting"
        if model := pool.get("loading") or pool.get("loaded"):
            activity = "is loading" if pool["loading"] else "has loaded"
            yield f"Endpoint {name} {activity} {model}; model swaps so far: {pool['swaps']:,}"


def _describe_budget_delay(status: Status) -> Iterator[str]:
    """Yield a line if calls or problems are waiting for budget."""
    if delayed := status["spend"].get("held_back"):
        counts = [format_count(delayed["calls"], "call")] if delayed["calls"] else []
        if delayed["problems"]:
            counts.append(format_count(delayed["problems"], "problem"))
        remedy = ""
        if sufficient_usd := delayed["ample_budget_usd"]:
            remedy = f"; a budget_usd of about {format_usd(sufficient_usd)} would remove the delay"
        elif status["stage"] == "generate":
            remedy = " until the first replies show the cost per call"
        yield f"The budget is delaying {' and '.join(counts)}{remedy}"
