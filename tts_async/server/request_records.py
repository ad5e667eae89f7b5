"""The answers, usage and first failure of one request."""

from collections.abc import Callable, Mapping
from typing import Any

from tts_async.config.simulator import SIMULATOR_HOST
from tts_async.models.client.budget import RowSink
from tts_async.pipeline.solution import CallTotals
from tts_async.server.models import ServedModel

# The error code for each failure cause that is due to the request itself. Only these failures' messages are
# returned to the client, because other messages reveal details of the upstream servers.
CLIENT_ERROR_CODES = {
    "context_overflow": "context_length_exceeded",
    "refused": "upstream_refused",
    "filtered": "content_filter",
    "bad_setting": "unsupported_value",
}


class RequestRecords:
    """The sink of one request's client. It collects answers and usage, and forwards rows to `sink`."""

    def __init__(self, model: ServedModel, sink: RowSink, log: Callable[[str, str], None]) -> None:
        self._model = model
        self._sink = sink
        self._log = log
        self.state_count = model.prepared.experiment.states
        self.planned_answer_count = model.answer_count
        self.answers: list[Mapping[str, Any]] = []
        self.first_failure: tuple[str, str] | None = None  # The cause and message.
        self.totals = CallTotals(is_priced=model.is_priced)
        self.is_simulated = False
        self._tokens_per_character: dict[int, float] = {}  # Of each call's text, by its key.

    def __call__(self, table: str, row: Mapping[str, Any]) -> None:
        if table == "calls":
            self._add_call(row)
        elif table == "answers":
            self.answers.append(row)
        elif table == "ends":  # The method ended the trajectory early.
            self.state_count, self.planned_answer_count = row["states"], row["answers"]
        elif table == "failures":
            self.record_failure(row["cause"], row["message"])
        self._sink(table, row)

    def _add_call(self, row: Mapping[str, Any]) -> None:
        self.totals.add_call(row)
        self.is_simulated |= row["host"] == SIMULATOR_HOST
        if row.get("text") and row["output_tokens"]:
            token_count, length = row["output_tokens"], len(row["text"])
            if row["reasoning_tokens"]:
                token_count = max(0, token_count - row["reasoning_tokens"])
            else:  # The output tokens include those of any thinking.
                length += len(row["thinking"])
            self._tokens_per_character[row["key"]] = token_count / length

    def get_text_tokens(self, answer: Mapping[str, Any]) -> int | None:
        """Return the tokens in the text of the row `answer`, or None if its call did not report them."""
        return round(len(answer["text"]) * self._tokens_per_character.get(answer["call_key"], 0)) or None

    def record_failure(self, cause: str, message: str) -> None:
        """Log a failure, and keep it if it is the request's first."""
        if self.first_failure is None:
            self.first_failure = cause, message
        # A provider's rejection may quote the request, and questions must not be logged.
        details = "a model rejected a request" if cause in CLIENT_ERROR_CODES else message
        self._log(cause, f"{self._model.name}: {cause}: {details}")
