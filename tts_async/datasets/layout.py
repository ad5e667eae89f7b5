"""Decide which columns of a problem file form a row's question, options and answer, and parse the rows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from tts_async.config.benchmark import Benchmark
from tts_async.datasets.cells import cell_to_text, get_nested_value, parse_chat, parse_literal, restore_latex
from tts_async.datasets.columns import ColumnSpec, format_quoted_list, normalize_name
from tts_async.datasets.gold_answers import extract_from_solution, split_items, split_string_items
from tts_async.datasets.multiple_choice import OptionSet, parse_options
from tts_async.errors import InputError
from tts_async.messages import Message

# The fields that occupy one column, with their alternative column names.
_SINGLE_COLUMN_FIELDS = {
    "id": ("problem_id", "question_id", "task_id", "unique_id", "uid"),
    "question": ("problem", "prompt", "input", "query", "problem_statement"),
    "answer": (
        *("gold", "gold_answer", "final_answer", "short_answer", "correct_answer", "expected_answer"),
        *("answers", "reference_answer", "ground_truth", "target"),
    ),
}
# Less specific column names, which apply only if none of the above is present.
_FALLBACK_NAMES = {
    "question": (
        "question_text",
        "problem_text",
        "messages",
        "instruction",
        "goal",
        "ctx",
        "sentence",
        "content",
    ),
    "answer": ("reward_model.ground_truth", "golden_answers"),
}
ANSWER_NAMES = (*_SINGLE_COLUMN_FIELDS["answer"], *_FALLBACK_NAMES["answer"])
# The fields that can span several columns. These patterns, and those below, match normalized column names.
_MULTI_COLUMN_FIELDS = {
    "context": r"contexts?|\w*passage|body|article|story|paragraph|premise|background|instruction|table",
    "options": r"\w*(?:options|choices)|endings|candidates|alternatives|mc1targets|targetscores",
    "wrong_answers": r"(?:(?:incorrect|wrong)(?:answer|option|choice)|distractor)s?\d*",
    "system": r"systemprompt|systemmessage",
}
# A column that holds one option. The groups are its prefix and its letter or number.
_OPTION_COLUMN = re.compile(r"(|op|opt|ans|sol|\w*(?:option|choice|ending|alternative|answer))([a-j]|\d\d?)")
# These columns hold the gold answer only in rows that have options. Otherwise `label` could mean anything.
_ANSWER_KEY_COLUMN = re.compile(
    r"(?:answer|correct(?:answer|option|choice)?|gold|label)(?:key|idx|index|letter|label|num|number|id)?|cop"
)
_SOLUTION_COLUMN = re.compile("solutions?")
_MEDIA_COLUMN = re.compile(
    r"(?:decoded|question|input)?(?:image|img|picture|figure|diagram|photo|audio|video)s?"
    r"(?:\d+|(?:path|url|file|filename|name|id|base64|bytes|preview)s?)?"
)
_EMPTY_MEDIA_VALUES = ("", "[]", "{}", "0", "false", "no", "none", "null", "na", "n/a", "nan")
_ROW_NUMBER_COLUMNS = ("idx", "index", "extra_info.index", "record_id", "qid")


@dataclass(slots=True)
class ParsedRow:
    """A row, parsed as far as is possible without the other rows of its file."""

    location: str
    id: str  # Empty if the file has no ids.
    row_number: str  # From a column such as `idx`. It distinguishes rows that repeat a question.
    history: tuple[Message, ...]
    question: str  # Includes the context, but not the options.
    options: OptionSet | None
    answer: Any  # The unparsed cell.
    extra_json: bytes  # The remaining columns, or empty. JSON takes several times less memory than objects.


class _ColumnPath(NamedTuple):
    """The position of a value in a row."""

    column_index: int
    keys: str = ""  # Dotted keys inside the column, if the value is nested.


def build_column_spec(benchmark: Benchmark) -> ColumnSpec:
    """Return the spec of the single-column fields, with the overrides in `benchmark.columns`."""
    overrides = {}
    for field, names in benchmark.columns.items():
        if field not in _SINGLE_COLUMN_FIELDS | _MULTI_COLUMN_FIELDS:
            valid_fields = ", ".join([*_SINGLE_COLUMN_FIELDS, *_MULTI_COLUMN_FIELDS])
            raise InputError(f"There is no field {field!r} to map. Choose from {valid_fields}.")
        if field in _SINGLE_COLUMN_FIELDS:
            if not isinstance(names, str):
                raise InputError(
                    f"columns.{field} takes one column name. List the other columns under columns.context."
                )
            overrides[field] = names
    return ColumnSpec(_SINGLE_COLUMN_FIELDS, ["question"], overrides, fallbacks=_FALLBACK_NAMES)


class Layout:
    """A parser for the rows that share one header. The rows of a JSON file can have different headers.

    `field_indexes` has the index in `header` of each single-column field that is present. A method's `used`
    parameter collects the indexes of the columns that the current row consumes. The other columns become
    `Problem.columns`.
    """

    def __init__(self, benchmark: Benchmark, header: Sequence[str], field_indexes: dict[str, int]) -> None:
        self._benchmark = benchmark
        self._header = header
        self._field_indexes = field_indexes
        overridden_names = {
            normalize_name(name) for field in _MULTI_COLUMN_FIELDS for name in self._get_override(field) or ()
        }
        # The columns that hold no single-column field, and that the job does not map to any other field.
        self._unassigned_indexes = [
            index
            for index, name in enumerate(header)
            if index not in field_indexes.values() and normalize_name(name) not in overridden_names
        ]
        self._field_paths = {field: self._find_field_paths(field) for field in _MULTI_COLUMN_FIELDS}
        if "options" not in benchmark.columns:
            del self._field_paths["options"][1:]  # Without a mapping, only the first match is the field.
        has_options_field = "options" in benchmark.columns or self._field_paths["options"]
        self._option_indexes = [] if has_options_field else self._find_option_columns()
        detects_answer = "answer" not in benchmark.columns
        self._answer_key_indexes = self._match_columns(_ANSWER_KEY_COLUMN) if detects_answer else []
        self._solution_indexes = self._match_columns(_SOLUTION_COLUMN) if detects_answer else []
        # The columns in which `parse_row` restores LaTeX commands.
        self._content_indexes = {
            *field_indexes.values(),
            *self._option_indexes,
            *(path.column_index for paths in self._field_paths.values() for path in paths),
        }
        self._media_indexes = self._match_columns(_MEDIA_COLUMN)
        self.may_have_media = bool(self._unassigned_indexes) and benchmark.images != "ignore"
        row_number_names = () if "id" in benchmark.columns else _ROW_NUMBER_COLUMNS
        self._row_number_paths = [path for name in row_number_names if (path := self._resolve_path(name))]
        self._always_used = {*field_indexes.values(), *self._media_indexes, *self._find_parent_columns()}
        # The columns by which results are broken down or clustered.
        self._breakdown_paths = {
            name: path for name in benchmark.grouping_columns if (path := self._resolve_path(name))
        }
        # Most files have only a question, an answer, and optionally an id and extra columns.
        has_special_columns = any(self._field_paths.values()) or self._option_indexes or self._breakdown_paths
        needs_solution = "answer" not in field_indexes and self._solution_indexes
        self._is_simple = not (has_special_columns or needs_solution)
        self._simple_extra_columns = self._list_unused_columns(self._always_used)

        # These accumulate as rows are parsed, for the notes on the file.
        self.context_columns: dict[str, None] = {}  # An ordered set.
        self.extra_columns: dict[str, int] = {}
        self.unescaped_latex: dict[str, str] = {}  # The original text of each repaired cell, by location.

    def find_missing_columns(self, field: str) -> list[str]:
        """Return the columns that the job maps to `field` but that are not in the header."""
        return [name for name in self._get_override(field) or () if not self._resolve_path(name)]

    def find_media_column(self, values: Sequence[Any]) -> str | None:
        """Return the name of the column that has an image or a recording in the row `values`, if any."""
        for index in self._unassigned_indexes:
            value = values[index]
            if isinstance(value, str) and value.startswith(("data:image/", "data:audio/")):
                return self._header[index]
            if index in self._media_indexes and _has_media(value):
                return self._header[index]
        return None

    def parse_row(self, location: str, values: Sequence[Any]) -> ParsedRow:
        """Parse the cells `values` of the row at `location`."""
        values = list(values)
        for index in self._content_indexes:
            value = values[index]
            # Most cells are text without a control character, and this test is faster than the call.
            if type(value) is not str or "\b" in value or "\f" in value or "\t" in value or "\r" in value:
                values[index] = self._restore_latex(value, location)
        field_indexes = self._field_indexes
        problem_id = cell_to_text(values[field_indexes["id"]]).strip() if "id" in field_indexes else ""
        row_number = ""
        for path in self._row_number_paths:
            row_number = row_number or cell_to_text(_get_value(values, path)).strip()
        text = values[field_indexes["question"]]
        # Fast path for a question that is not a chat. It gives the same result in a third of the time.
        text = cell_to_text(text).strip() if type(text) is str else ""
        if self._is_simple and text and text[0] not in "[{":
            extra_json = b""
            if extra_columns := self._simple_extra_columns:
                self.extra_columns |= extra_columns
                extra_values = {name: values[index] for name, index in extra_columns.items()}
                extra_json = _encode_columns(extra_values, location)
            answer = values[field_indexes["answer"]] if "answer" in field_indexes else None
            return ParsedRow(location, problem_id, row_number, (), text, None, answer, extra_json)
        return self._parse_complex_row(location, values, problem_id, row_number)

    def _parse_complex_row(
        self, location: str, values: Sequence[Any], problem_id: str, row_number: str
    ) -> ParsedRow:
        """Parse a row that may have a chat, a context, options, a worked solution or breakdown columns."""
        used = set(self._always_used)
        fields = {field: values[index] for field, index in self._field_indexes.items()}
        context = list(map(_format_passage, self._consume_field("context", values, used)))
        history, question = parse_chat(self._default_to_instruction(fields["question"], values), location)
        system_texts = map(_format_passage, self._consume_field("system", values, used))
        if system := "\n\n".join(filter(None, system_texts)):
            history = (Message("system", system), *history)
        question = self._prepend_context(question, context)
        options, answer = self._parse_options_and_answer(fields, values, used, location)
        extra_columns = self._list_unused_columns(used)
        self.extra_columns |= extra_columns
        extra_values = {name: values[index] for name, index in extra_columns.items()}
        extra_values |= {
            name: _get_value(values, path)
            for name, path in self._breakdown_paths.items()
            if not self._is_gold_column(path.column_index, used)
        }
        extra_json = _encode_columns(extra_values, location)
        return ParsedRow(location, problem_id, row_number, history, question, options, answer, extra_json)

    def _find_parent_columns(self) -> Iterator[int]:
        """Yield the indexes of the columns that contain a nested question or answer.

        They count as used, because the gold answer would otherwise be part of an extra column.
        """
        for field in self._field_indexes.keys() & {"question", "answer"}:
            parent_name = self._header[self._field_indexes[field]].partition(".")[0]
            if path := self._resolve_path(parent_name):
                yield path.column_index

    def _list_unused_columns(self, used: set[int]) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._header) if index not in used and name.strip()}

    def _restore_latex(self, value: Any, location: str) -> Any:
        """Apply `restore_latex` to `value` or its items, and record a repair in `unescaped_latex`."""
        if isinstance(value, list):
            return [item if isinstance(item, list) else self._restore_latex(item, location) for item in value]
        if (restored := restore_latex(value)) is not value:
            self.unescaped_latex[location] = value
        return restored

    def _default_to_instruction(self, question: Any, values: Sequence[Any]) -> Any:
        """Return `question`, or the `instruction` column if `question` is empty, as in Alpaca's layout."""
        path = self._resolve_path("instruction") if question in ("", None) else None
        return _get_value(values, path) if path else question

    def _prepend_context(self, question: str, context: list[str]) -> str:
        """Return `question`, preceded by the passages of `context` that it does not already contain."""
        passages = []
        for path, passage in zip(self._field_paths["context"], context, strict=True):
            if passage and passage not in question:
                passages.append(passage)
                self.context_columns[self._header[path.column_index]] = None
        return "\n\n".join([*passages, question])

    def _parse_options_and_answer(
        self, fields: dict[str, Any], values: Sequence[Any], used: set[int], location: str
    ) -> tuple[OptionSet | None, Any]:
        """Return the row's options and its answer, which may come from an answer key or solution column."""
        answer = fields.get("answer")
        options = self._parse_options(fields, values, used, location)
        if options:
            used.update(self._answer_key_indexes)
            candidates = (answer, *(values[index] for index in self._answer_key_indexes))
            return options, next((cell for cell in candidates if cell_to_text(cell).strip()), None)
        if "answer" not in fields:
            for index in self._solution_indexes:
                if answer := extract_from_solution(values[index]):
                    used.add(index)
                    break
        return None, answer

    def _parse_options(
        self, fields: dict[str, Any], values: Sequence[Any], used: set[int], location: str
    ) -> OptionSet | None:
        """Return the row's options from the first layout that applies, or None for an open question.

        The layouts are an options field, one column per option, options nested in the question, and the
        answer with its distractors.
        """
        answer = cell_to_text(fields.get("answer")).strip()
        if cells := self._consume_field("options", values, used):
            return parse_options(cells[0] if len(cells) == 1 else cells, location)
        if self._option_indexes:
            first_name = self._header[self._option_indexes[0]]
            # If the answer is not alphabetic, columns `a` and `b` may be the problem's operands.
            if first_name != "a" or not answer or answer.isalpha():
                used.update(self._option_indexes)
                options = parse_options([values[index] for index in self._option_indexes], location)
                return options and options._replace(numbered_from_one=first_name.endswith("1"))
        if "options" in self._benchmark.columns:
            return None
        if isinstance(fields["question"], dict):
            return parse_options(fields["question"].get("choices"), location)
        return self._parse_distractors(fields["answer"], values, used, location) if answer else None

    def _parse_distractors(
        self, answer: Any, values: Sequence[Any], used: set[int], location: str
    ) -> OptionSet | None:
        """Return the options that consist of `answer` and the row's wrong answers, if it has enough."""
        paths = self._field_paths["wrong_answers"]
        cells = [_get_value(values, path) for path in paths]
        # A single column holds a list of distractors. In one of several columns, `[0, 1]` is one distractor.
        is_list_column = len(cells) == 1
        if is_list_column:
            distractors = split_items(cells[0])
        else:
            distractors = [text for cell in cells if (text := cell_to_text(cell).strip())]
        # Unless the job maps the column, a single incorrect answer is more likely an example than an option.
        min_distractors = 1 if "wrong_answers" in self._benchmark.columns else 2
        if len(distractors) < min_distractors:
            return None
        used.update(path.column_index for path in paths)
        correct_texts = split_string_items(answer)[:1] if is_list_column else [cell_to_text(answer).strip()]
        # Sorting makes the problem's id and shuffled order independent of the order of the columns.
        texts = list(dict.fromkeys([*correct_texts, *sorted(distractors)]))
        file_order = tuple(map(texts.index, dict.fromkeys([*correct_texts, *distractors])))
        options = parse_options(texts, location)
        return options and options._replace(correct_indexes=(0,), file_order=file_order)

    def _consume_field(self, field: str, values: Sequence[Any], used: set[int]) -> list[Any]:
        """Return the cells of the multi-column `field`, and add the columns that it fully uses to `used`."""
        if not self._field_paths[field]:
            return []
        used.update(index for index, keys in self._field_paths[field] if not keys)
        return [_get_value(values, path) for path in self._field_paths[field]]

    def _is_gold_column(self, index: int, used: set[int]) -> bool:
        """Return whether column `index` is in `used` and is an answer, answer key or solution column."""
        return index in used and (
            index == self._field_indexes.get("answer")
            or index in self._answer_key_indexes + self._solution_indexes
        )

    def _get_override(self, field: str) -> list[str] | None:
        """Return the column names that the job maps to `field`, or None if it has no mapping."""
        names = self._benchmark.columns.get(field)
        return None if names is None else list(filter(None, [names] if isinstance(names, str) else names))

    def _find_field_paths(self, field: str) -> list[_ColumnPath]:
        """Return the columns of the multi-column `field`: those that the job maps, or else those detected."""
        if (names := self._get_override(field)) is None:
            return list(map(_ColumnPath, self._match_columns(re.compile(_MULTI_COLUMN_FIELDS[field]))))
        return [path for name in names if (path := self._resolve_path(name))]

    def _match_columns(self, pattern: re.Pattern[str]) -> list[int]:
        """Return the indexes of the unassigned columns whose normalized name matches `pattern`."""
        return [
            index
            for index in self._unassigned_indexes
            if pattern.fullmatch(normalize_name(self._header[index]))
        ]

    def _resolve_path(self, name: str) -> _ColumnPath | None:
        """Return the position of `name`, which is a column name or `column.key`, or None if it is absent."""
        parent_name, _, nested_keys = name.partition(".")
        normalized_header = list(map(normalize_name, self._header))
        for column_name, keys in ((name, ""), (parent_name, nested_keys)):
            if column_name in self._header:
                return _ColumnPath(self._header.index(column_name), keys)
            if normalize_name(column_name) in normalized_header:
                return _ColumnPath(normalized_header.index(normalize_name(column_name)), keys)
        return None

    def _find_option_columns(self) -> list[int]:
        """Return the indexes of columns that hold one option each, such as A to D or option1 to option4."""
        series_by_prefix: dict[str, dict[str, int]] = {}
        for index in self._unassigned_indexes:
            name = normalize_name(self._header[index])
            match = _OPTION_COLUMN.fullmatch(name)
            if match and not re.fullmatch(_MULTI_COLUMN_FIELDS["wrong_answers"], name):
                # Labels are padded to two characters so that numbers sort correctly: "a" becomes "0a".
                series_by_prefix.setdefault(match[1], {})[match[2].zfill(2)] = index
        for prefix, index_by_label in series_by_prefix.items():
            labels = sorted(index_by_label)
            # Next to an answer column, answer1 and answer2 are more likely annotators' answers than options.
            may_be_answers = "ans" in prefix and "answer" in self._field_indexes
            is_lettered = labels[:2] == ["0a", "0b"]
            is_numbered = labels[:2] in (["00", "01"], ["01", "02"])
            if is_lettered or (is_numbered and prefix and not may_be_answers):
                return [index_by_label[label] for label in labels]
        return []


def _get_value(values: Sequence[Any], path: _ColumnPath) -> Any:
    value = values[path.column_index]
    return get_nested_value(value, path.keys) if path.keys else value


def _has_media(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_media, value.values() if isinstance(value, dict) else value))
    return cell_to_text(value).strip().lower() not in _EMPTY_MEDIA_VALUES


def _format_passage(value: Any) -> str:
    """Return the cell `value` as text. A list of strings gives one line each, and other lists give JSON."""
    paragraphs = parse_literal(value)
    if isinstance(paragraphs, list) and all(isinstance(paragraph, str) for paragraph in paragraphs):
        return "\n".join(map(cell_to_text, paragraphs)).strip()
    return cell_to_text(value).strip()


def _encode_columns(columns: dict[str, Any], location: str) -> bytes:
    """Return `columns` as JSON."""
    try:
        return orjson.dumps(columns, _to_serializable)
    except orjson.JSONEncodeError:
        pass
    try:  # orjson rejects unpaired surrogates. The standard library encodes them, and they are then replaced.
        text = json.dumps(columns, ensure_ascii=False, default=_to_serializable)
        return orjson.dumps(json.loads(cell_to_text(text)))
    except orjson.JSONEncodeError, RecursionError:
        raise InputError(
            f"{location}: one of the columns {format_quoted_list(columns)} is nested too deeply. Remove it."
        ) from None


def _to_serializable(value: Any) -> Any:
    """Convert a JSON float, which the reader keeps as bytes, to a float. Other binary data becomes None."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return float(value)
    except ValueError:
        return None
