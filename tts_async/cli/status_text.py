"""Format a run's status for the `status` command and the progress displays."""

from tts_async.cli.terminal import format_cost, format_number, format_table
from tts_async.commands.status_notices import describe_state, list_delays, list_errors
from tts_async.store.status import Status
from tts_async.utils.text import format_duration


def format_status(status: Status) -> str:
    """Return `status` on several lines, with a table of models and an example of each kind of failure."""
    lines = [_format_title(status)]
    if status["models"]:
        rows = [["model", "done", "in flight", "tokens/s", "cost", "time left"]]
        for name, model in status["models"].items():
            counts = map(format_number, (model["done"], model["in_flight"], model["tokens_per_second"]))
            rows.append([name, *counts, format_cost(model["usd"]), format_duration(model["seconds_left"])])
        lines.append(format_table(rows))
    return "\n".join([*lines, *_format_details(status), *list_errors(status)])


def format_status_line(status: Status) -> str:
    """Return `status` on one line, for logs. It lists only the models that have calls in flight."""
    parts = [_format_title(status)]
    parts += [
        f"{name} {model['done']:,} done, {model['in_flight']:,} in flight, "
        f"{format_number(model['tokens_per_second'])} tokens/s, {format_cost(model['usd'])}"
        for name, model in status["models"].items()
        if model["in_flight"]
    ]
    parts += _format_details(status)
    if failed_count := sum(failure["calls"] for failure in status["failures"].values()):
        parts.append(f"{failed_count:,} failed")
    return " | ".join(parts)


def _format_title(status: Status) -> str:
    state = describe_state(status)
    answers = f"{status['answers']['done']:,} of {status['answers']['planned']:,} answers"
    time_left = f", {format_duration(status['seconds_left'])} left" if status.get("seconds_left") else ""
    return f"{status['name']}{' (simulated)' if status['simulated'] else ''}: {state}, {answers}{time_left}"


def _format_details(status: Status) -> list[str]:
    """Return lines on the progress of tasks, the spend, the oldest call and any delays."""
    lines = [f"{label}: {task['done']:,} of {task['total']:,}" for label, task in status["tasks"].items()]
    spend = status["spend"]
    if spend["usd"] or spend["unconfirmed_usd"] or spend["budget_usd"] is not None:
        line = f"Spent {format_cost(spend['usd'])}"
        if spend["budget_usd"] is not None:
            line += f" of {format_cost(spend['budget_usd'])}"
        if spend["unconfirmed_usd"]:
            line += f", and {format_cost(spend['unconfirmed_usd'])} unconfirmed"
        lines.append(line)
    if call := status["oldest_call"]:
        problem = f" on problem {call['problem']}" if "problem" in call else ""
        lines.append(f"Oldest call in flight: {format_duration(call['seconds'])}, {call['drawn']}{problem}")
    return lines + list_delays(status)
