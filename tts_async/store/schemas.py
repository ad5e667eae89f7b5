"""The schemas of the stored tables. Any change here needs a new FORMAT_VERSION and a tested migration."""

import pyarrow as pa

FORMAT_VERSION = 4

EXPERIMENT_COLUMNS = ("benchmark", "method", "variant", "model")
GROUP_COLUMNS = (*EXPERIMENT_COLUMNS, "problem")
TRAJECTORY_COLUMNS = (*GROUP_COLUMNS, "seed")
POSITION_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "slot")  # These identify one answer.

_TEXT, _HASH, _COUNT = pa.string(), pa.int64(), pa.int32()
_TRAJECTORY_FIELDS = [*((name, _TEXT) for name in GROUP_COLUMNS), ("seed", _COUNT)]
_POSITION_FIELDS = [*_TRAJECTORY_FIELDS, ("step", _COUNT), ("slot", _COUNT)]
# In a call of a later stage, such as grading, the position columns that do not apply are null.
_CALL_FIELDS = [
    ("key", _HASH),
    *_POSITION_FIELDS,
    ("call", _COUNT),
    ("stage", _TEXT),
    ("role", _TEXT),
    ("drawn", _TEXT),
]
# `Score.value` and `Score.feedback`. A boolean grade has the value 0 or 1.
_SCORE_FIELDS = [("grade_score", pa.float64()), ("feedback", _TEXT)]

# Append-only tables. Each is a directory of Parquet parts and journal segments.
APPEND_TABLES = {
    "calls": pa.schema(
        [
            *_CALL_FIELDS,
            ("text", _TEXT),
            ("thinking", _TEXT),
            ("finish_reason", _TEXT),
            ("input_tokens", _COUNT),
            ("output_tokens", _COUNT),
            ("reasoning_tokens", _COUNT),
            ("cached_tokens", _COUNT),
            ("cost", pa.float64()),  # USD as billed, else at list price. Null if neither is known.
            ("latency", pa.float64()),
            ("host", _TEXT),
            ("attempts", _COUNT),
            ("resampled", pa.bool_()),
            ("prompt_crc", _HASH),
            ("reservation", _HASH),
            ("time", pa.float64()),
            ("messages", _TEXT),  # The output of `pack_messages`. Null in calls from format 1.
            ("served_model", _TEXT),
            ("settings", _TEXT),  # JSON: the request's settings that differ from the model's in the job.
            ("logprobs", pa.list_(pa.float32())),  # One per sampled token.
            ("tool_calls", _TEXT),  # JSON: the tool calls that the response requested.
            ("reasoning_details", _TEXT),  # JSON: the provider's opaque reasoning, to send back unchanged.
        ]
    ),
    "answers": pa.schema(
        [
            ("key", _HASH),
            *_POSITION_FIELDS,
            ("parents", pa.list_(_COUNT)),
            ("text", _TEXT),
            ("finish_reason", _TEXT),
            ("drawn", _TEXT),
            ("call_key", _HASH),
            ("score", pa.float64()),  # The value that the method assigned to the answer.
            ("notes", _TEXT),  # JSON that the method passes to the next state.
            # The next four columns are set only in imported answers.
            ("given_correct", pa.bool_()),
            ("given_cluster", _TEXT),
            ("given_vector", _HASH),
            ("thinking", _TEXT),  # A generated answer's thinking is in `calls`.
            # The text's checksum. A regenerated answer has the same key, but must not reuse the old grade.
            ("checksum", _HASH),
            # The remaining columns are set only in imported answers.
            ("given_score", pa.float64()),  # Takes precedence over the grader's `grade_score`.
            ("given_input_tokens", _COUNT),
            ("given_output_tokens", _COUNT),
            ("given_cost", pa.float64()),
            ("randomized", pa.bool_()),  # Whether `drawn` was chosen independently of the parent.
            # In a tree, `step` is the depth, and `parents` is empty if the parent was not imported.
            ("given_id", _TEXT),
            ("given_parent_id", _TEXT),
            ("generation_index", _COUNT),  # The order of generation within the trajectory, from 0.
        ]
    ),
    # The JSON results of `turn.once`, stored so that each custom step runs only once.
    "steps": pa.schema(
        [("key", _HASH), *_POSITION_FIELDS, ("name", _TEXT), ("result", _TEXT), ("seconds", pa.float64())]
    ),
    # Trajectories that ended before their planned length, with their actual length.
    "ends": pa.schema(
        [("key", _HASH), *_TRAJECTORY_FIELDS, ("states", _COUNT), ("answers", _COUNT), ("reason", _TEXT)]
    ),
    # A failure is unresolved until `calls` or `answers` contains its key.
    "failures": pa.schema([*_CALL_FIELDS, ("cause", _TEXT), ("message", _TEXT), ("time", pa.float64())]),
    # A reservation is open until a call refers to it, or a second row refunds it with a negative amount.
    "reservations": pa.schema(
        [
            ("key", _HASH),
            ("usd", pa.float64()),  # The amount is the sum over all rows with the same key.
            ("drawn", _TEXT),
            ("call_id", _TEXT),  # The provider's ID for the attempt, used to look up its cost.
            ("confirmed", pa.bool_()),  # No response arrived, and with this row the sum equals the bill.
        ]
    ),
    # The cached results of rule graders, keyed by grader, problem, gold answer and final answer.
    "verdicts": pa.schema([("key", _HASH), ("outcome", _TEXT), ("detail", _TEXT), *_SCORE_FIELDS]),
    # Unit vectors, keyed by embedder and text.
    "vectors": pa.schema([("key", _HASH), ("vector", pa.list_(pa.float32()))]),
}

# The tables that record paid work, each with the columns that uniquely identify a row. Only the holder of the
# run directory's writer lock may write to them.
PAID_TABLES = {
    "answers": ("key",),
    "ends": ("key", "answers"),
    "steps": ("key",),
    "reservations": ("key", "usd", "confirmed"),  # A correction may equal the amount that it corrects.
    "calls": ("key", "time"),  # Texts may be embedded again under the same key.
    "failures": ("key", "time"),
}

# Tables that are a single Parquet file, which is replaced atomically.
FILE_TABLES = {
    "problems": pa.schema(
        [
            *((name, _TEXT) for name in ("benchmark", "problem", "question", "gold")),
            ("own_format", pa.bool_()),
            ("details", _TEXT),
            ("accepted", pa.list_(_TEXT)),
            ("choices", pa.list_(_TEXT)),
            ("history", pa.list_(pa.struct([("role", _TEXT), ("content", _TEXT)]))),
            ("columns", _TEXT),  # JSON.
        ]
    ),
    # The trajectories that each job requests.
    "plan": pa.schema(
        [
            ("job", _TEXT),
            *_TRAJECTORY_FIELDS,
            ("states", _COUNT),
            ("answers", _COUNT),  # The number of answers that the trajectory stores when it is finished.
            ("population", _COUNT),  # Only lower slots are requested. Null in imports, whose states may vary.
            # A fork continues state `fork_step` of another trajectory, and stores only the later states.
            ("source_trajectory", _HASH),  # The source's key, from `compute_trajectory_key`.
            ("fork_step", _COUNT),
        ]
    ),
    "grades": pa.schema(
        [
            ("key", _HASH),  # The answer's key.
            ("final", _TEXT),  # The extracted final answer, or null if there is none.
            ("canonical", _TEXT),  # Equal for all equivalent final answers to one problem.
            ("outcome", _TEXT),  # correct, wrong, scored (no verdict), no_gold, error, timeout or pending.
            ("correct", pa.bool_()),  # Null unless the outcome is correct or wrong.
            ("basis", _HASH),  # A hash of the problem and the text that were graded.
            ("grader", _HASH),  # A hash of the grader's code and the judge.
            *_SCORE_FIELDS,
        ]
    ),
    # For methods that define `output` (f_o in the paper): whether each answer is an output of its state.
    # `basis` is a hash of the state that `output` was given, and `method` is a hash of its code.
    "outputs": pa.schema([("key", _HASH), ("output", pa.bool_()), ("basis", _HASH), ("method", _HASH)]),
    # The audit judge's verdicts on a sample of answers.
    "audit": pa.schema(
        [("key", _HASH), ("benchmark", _TEXT), ("correct", pa.bool_()), ("audit_correct", pa.bool_())]
    ),
    # One row per embedded answer and analysis seed. `vector_key` is null for an empty answer.
    # `recipe` is a hash of the summariser and embedder, and `basis` is a hash of their input.
    "embedded": pa.schema(
        [
            ("key", _HASH),
            ("analysis_seed", _COUNT),
            ("vector_key", _HASH),
            ("recipe", _HASH),
            ("basis", _HASH),
        ]
    ),
}
