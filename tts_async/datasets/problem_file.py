"""Build problems from a user's file, making the decisions that depend on all of its rows."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import orjson

from tts_async import plugins
from tts_async.config.benchmark import Benchmark
from tts_async.datasets import gold_answers
from tts_async.datasets.cells import (
    cell_to_text,
    derive_problem_id,
    parse_gold_answer,
    reject_unescaped_latex,
)
from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.file_readers import read_records
from tts_async.datasets.layout import Layout, ParsedRow, build_column_spec
from tts_async.datasets.multiple_choice import (
    ANSWER_FORMATS,
    OPTION_LETTERS,
    AnswerKey,
    OptionSet,
    find_displayed_order,
    format_options,
    match_options,
    parse_lettered_options,
    parse_options,
    resolve_answer_keys,
)
from tts_async.datasets.option_order import shuffle_options
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.utils.text import format_count

# The limit applies both to the file on disk and to its problems in memory.
MAX_FILE_BYTES = 2 << 30
# If the correct option is first in every one of at least this many problems, the options are shuffled.
_MIN_ALWAYS_FIRST_COUNT = 10
_SINGLE_CHOICE_INSTRUCTION = "Answer with the letter of the right option."
_MULTI_SELECT_INSTRUCTION = "One or more options are right. Answer with the letters of all of them."


class ProblemFile:
    """A parsed and validated file of problems.

    The whole file is always read, so a problem is interpreted the same way in a sample as in the full set.
    `notes` has sentences that tell the user how the file was read.
    """

    def __init__(self, benchmark: Benchmark, path: Path) -> None:
        self._benchmark, self._path = benchmark, path
        self.notes: list[str] = []
        self._row_count = 0  # Including duplicates.
        self._extra_columns: dict[str, None] = {}  # An ordered set of the columns not sent to the model.
        # Lists of answers are split only for these graders. The judge and custom graders get them unchanged.
        self._has_rule_grader = benchmark.grader_name in ("auto", "math", "choice", "amo")
        self._rows = self._assign_ids(self._read_rows())
        self._correct_indexes = self._resolve_correct_options()
        # The gold answers of the open-ended problems, which have no options.
        self._open_golds = {
            problem_id: self._parse_golds(row) for problem_id, row in self._rows.items() if not row.options
        }
        # The number of rows whose options themselves mark which ones are correct.
        self._marked_count = sum(
            1 for row in self._rows.values() if row.options and row.options.correct_indexes
        )
        self._check_golds()
        correct_indexes = self._correct_indexes.values()
        has_enough_problems = len(correct_indexes) >= _MIN_ALWAYS_FIRST_COUNT
        # Whether the first option is the correct one in every problem.
        self._is_always_first = has_enough_problems and all(indexes == (0,) for indexes in correct_indexes)
        # In a multi-select file, the model is asked for the letters of all correct options.
        self._is_multi_select = benchmark.answer_is != "any_of" and any(
            len(indexes) > 1 for indexes in correct_indexes
        )
        if self._is_always_first or self._marked_count:
            self.notes.append(
                "The options are shuffled, because their order in the file could reveal the answer."
            )

    @property
    def ids(self) -> list[str]:
        return list(self._rows)

    def build_problems(self, benchmark_name: str, ids: Iterable[str]) -> list[Problem]:
        return [self._build_problem(benchmark_name, problem_id) for problem_id in ids]

    def _read_rows(self) -> list[ParsedRow]:
        """Return the file's rows, except exact duplicates and rows that `images = "skip"` excludes."""
        if self._path.is_file() and self._path.stat().st_size > MAX_FILE_BYTES:
            raise self._make_size_error()
        layouts: dict[tuple[str, ...], Layout] = {}
        rows_by_content: dict[object, ParsedRow] = {}
        memory_bytes = skipped_count = 0
        layout = previous_header = None
        records = read_records(self._path, build_column_spec(self._benchmark))
        for (location, header, values), field_indexes in records:
            if layout is None or header != previous_header:
                layout = layouts.get(header) or Layout(self._benchmark, header, field_indexes)
                layouts[header], previous_header = layout, header
            if layout.may_have_media and (column := layout.find_media_column(values)):
                if self._benchmark.images == "refuse":
                    raise _make_media_error(location, column)
                skipped_count += 1
                continue
            row = layout.parse_row(location, values)
            self._row_count += 1
            answer = cell_to_text(row.answer)
            content = row.id or row.row_number, row.history, row.question, row.options, answer
            if rows_by_content.setdefault(content, row) is row:
                # 1000 bytes is an estimate of the fixed overhead of a row's objects.
                memory_bytes += 1000 + row.question.__sizeof__() + len(row.extra_json) + len(answer)
                if memory_bytes > MAX_FILE_BYTES:
                    raise self._make_size_error()
        if not rows_by_content:
            raise InputError(f"{self._path}: every problem has an image. Use a file of text problems.")
        if skipped_count:
            self.notes.append(
                f"Skipped {format_count(skipped_count, 'problem')} with an image or a recording."
            )
        self._check_unescaped_latex(list(layouts.values()))
        self._check_columns(list(layouts.values()), next(iter(layouts)))
        return list(rows_by_content.values())

    def _make_size_error(self) -> InputError:
        return InputError(
            f"{self._path} exceeds {MAX_FILE_BYTES >> 30} GiB, and problems are kept in memory. "
            "Check that this is the intended file, and keep only the rows and columns that you need."
        )

    def _check_unescaped_latex(self, layouts: list[Layout]) -> None:
        """Add a note if LaTeX was restored in a few rows, or raise InputError if over 5% were affected."""
        if cells := [cell for layout in layouts for cell in layout.unescaped_latex.items()]:
            # Published files have a few such rows. Many suggest hand-typed LaTeX, in which commands such
            # as `\nu` are corrupted undetectably.
            if len(cells) > self._row_count / 20:
                location, text = cells[0]
                reject_unescaped_latex(text, location)
            rows = format_count(len(cells), "row")
            self.notes.append(f"Restored LaTeX commands that JSON read as control characters in {rows}.")

    def _check_columns(self, layouts: list[Layout], header: tuple[str, ...]) -> None:
        """Raise InputError if a mapped column is absent from all `layouts`. Add notes on the columns' use."""
        for field in self._benchmark.columns:
            if all(missing := [layout.find_missing_columns(field) for layout in layouts]):
                raise InputError(
                    f"{self._path}: there is no {format_quoted_list(missing[0])} for the {field}. "
                    f"Choose from {format_quoted_list(header)}."
                )
        if context_columns := {name: None for layout in layouts for name in layout.context_columns}:
            self.notes.append(f"Columns sent before the question: {format_quoted_list(context_columns)}.")
        self._extra_columns = {name: None for layout in layouts for name in layout.extra_columns}
        if self._extra_columns:
            self.notes.append(f"Columns not sent to the model: {format_quoted_list(self._extra_columns)}.")

    def _assign_ids(self, rows: list[ParsedRow]) -> dict[str, ParsedRow]:
        """Return `rows` by problem id. A row without an id gets the hash of its question."""
        ids = [row.id or derive_problem_id(_format_identity(row)) for row in rows]
        rows_by_id = dict(zip(ids, rows, strict=True))
        if len(rows_by_id) < len(ids):
            rows_by_id = self._disambiguate_ids(ids, rows)
        if duplicate_count := self._row_count - len(rows_by_id):
            self.notes.append(f"Skipped {format_count(duplicate_count, 'duplicate row')}.")
        return rows_by_id

    def _disambiguate_ids(self, ids: list[str], rows: list[ParsedRow]) -> dict[str, ParsedRow]:
        """Return `rows` by id, replacing repeated hashes in `ids` with row numbers or hashes of the answers.

        A unique question keeps its hash, regardless of the other rows.
        """
        id_counts = Counter(ids)
        rows_by_id: dict[str, ParsedRow] = {}
        for row, problem_id in zip(rows, ids, strict=True):
            if id_counts[problem_id] > 1 and not row.id:
                problem_id = row.row_number or derive_problem_id(f"{problem_id} {cell_to_text(row.answer)}")
            if (earlier := rows_by_id.setdefault(problem_id, row)) is not row:
                raise InputError(
                    f"{row.location} repeats the id {format_quoted_list([problem_id])} of "
                    f"{earlier.location.rpartition(', ')[2]}. Give each problem a unique id, or set "
                    'columns = { id = "" } to ignore the ids in the file.'
                )
        repeated = format_count(len(ids) - len(id_counts), "repeated question")
        self.notes.append(f"Kept {repeated} with a different row number or answer.")
        return rows_by_id

    def _parse_golds(self, row: ParsedRow) -> list[str]:
        """Return the accepted answers of `row`, interpreting its answer cell according to `answer_is`."""
        answer_is = self._benchmark.answer_is
        if answer_is == "any_of":
            return gold_answers.split_items(row.answer)
        if answer_is == "all_of":
            return [", ".join(parts)] if (parts := gold_answers.split_items(row.answer)) else []
        if answer_is == "as_typed" or not self._has_rule_grader:
            return [gold] if (gold := parse_gold_answer(row.answer)) else []
        return gold_answers.parse_accepted_answers(row.answer, row.location)

    def _check_golds(self) -> None:
        """Reject gold answers that look corrupted, and add notes on missing and alternative answers."""
        if self._benchmark.answer_is != "as_typed":
            golds = [golds[0] for golds in self._open_golds.values() if golds and not golds[0].isdigit()]
            gold_answers.reject_spreadsheet_artifacts(golds, self._locate_gold)
            if self._has_rule_grader:
                self.notes += gold_answers.check_number_locale(golds, self._locate_gold)
        problem_count, open_count = len(self._rows), len(self._open_golds)
        open_with_gold = sum(map(bool, self._open_golds.values()))
        if multi_answer_count := sum(len(golds) > 1 for golds in self._open_golds.values()):
            self.notes.append(
                f"Any of the listed answers is accepted for {format_count(multi_answer_count, 'problem')}."
            )
        missing_count = problem_count - len(self._correct_indexes) - self._marked_count - open_with_gold
        is_scored = missing_count == problem_count and plugins.is_custom(self._benchmark.grader_name)
        if missing_count and not is_scored:
            self.notes.append(
                f"There is no gold answer for {missing_count:,} of {format_count(problem_count, 'problem')}. "
                'If a column contains it, set columns = { answer = "NAME" }.'
            )
        if 0 < open_count < problem_count:
            self.notes.append(f"There are no options for {open_count:,} of {problem_count:,} problems.")
        if open_count == problem_count and "options" not in self._benchmark.columns:
            self._reject_undetected_options()

    def _locate_gold(self, gold: str) -> str:
        """Return the location of the first row whose first accepted answer is `gold`."""
        problem_id = next(problem_id for problem_id, golds in self._open_golds.items() if golds[:1] == [gold])
        return self._rows[problem_id].location

    def _reject_undetected_options(self) -> None:
        """Raise InputError if every answer seems to refer to options in columns that would not be sent."""
        all_golds = self._open_golds.values()
        are_letters = all(golds and golds[0] in set(OPTION_LETTERS[:10]) for golds in all_golds)
        if are_letters and any(parse_lettered_options(row.question) for row in self._rows.values()):
            return
        # A series is a set of columns whose names differ only in the last character, such as w1, w2 and w3.
        series_sizes = Counter(name[:-1] for name in self._extra_columns)

        def could_be_options(series_size: int) -> bool:
            """Return whether a series has 3 or more columns, and all answers are letters or its indexes."""
            indexes = set(map(str, range(series_size + 1)))
            return series_size > 2 and (
                are_letters or all(golds and golds[0] in indexes for golds in all_golds)
            )

        option_columns = [name for name in self._extra_columns if could_be_options(series_sizes[name[:-1]])]
        if not option_columns:  # One column may hold a list of options.
            option_columns = [
                name
                for name in self._extra_columns
                if all(self._refers_to_column(problem_id, name) for problem_id in self._rows)
            ]
        if option_columns:
            raise InputError(
                f"{self._path}: the answers seem to refer to options in "
                f"{format_quoted_list(option_columns)}, which would not be sent. "
                f"Set columns = {{ options = {json.dumps(option_columns)} }}, "
                'or options = "" if these are not options.'
            )
        if are_letters:
            self.notes.append("The answers are letters, but no question contains lettered options.")

    def _refers_to_column(self, problem_id: str, column: str) -> bool:
        """Return whether the problem's answer is a letter or index of a list of options in `column`."""
        extra_values = orjson.loads(self._rows[problem_id].extra_json or b"{}")
        try:
            options = parse_options(extra_values.get(column), column)
        except InputError:
            return False
        golds = self._open_golds[problem_id]
        if not options or len(options.texts) < 2 or not golds:
            return False
        return any(match_options(golds, options, name) for name in ANSWER_FORMATS if name != "text")

    def _resolve_correct_options(self) -> dict[str, tuple[int, ...]]:
        """Return the indexes of the correct options for each problem whose answer refers to its options."""
        keys = {
            problem_id: AnswerKey(row.location, golds, row.options)
            for problem_id, row in self._rows.items()
            if row.options and not row.options.correct_indexes and (golds := _split_option_answer(row))
        }
        if not keys:
            return {}
        indexes = resolve_answer_keys(list(keys.values()), self._benchmark.answer_is, self.notes)
        return dict(zip(keys, indexes, strict=True))

    def _build_problem(self, benchmark_name: str, problem_id: str) -> Problem:
        row = self._rows[problem_id]
        if row.options:
            question, choices, golds = self._format_multiple_choice(problem_id, row, row.options)
        else:
            question, choices, golds = row.question, (), self._open_golds[problem_id]
        return Problem(
            benchmark_name,
            problem_id,
            question,
            gold=golds[0] if golds else None,
            own_format=self._benchmark.own_format,
            accepted=tuple(golds[1:]),
            choices=choices,
            history=row.history,
            columns=orjson.loads(row.extra_json) if row.extra_json else {},
        )

    def _format_multiple_choice(
        self, problem_id: str, row: ParsedRow, options: OptionSet
    ) -> tuple[str, tuple[str, ...], list[str]]:
        """Return the question to send for `row`, its `options` in displayed order, and its gold answers."""
        displayed_order = find_displayed_order(row.question, options.texts)
        order = displayed_order or list(range(len(options.texts)))
        if not displayed_order and (options.correct_indexes or self._is_always_first):
            order = shuffle_options(options, self._benchmark.shuffle_seed, _format_identity(row))
        choices = tuple(options.texts[index] for index in order)
        correct_indexes = options.correct_indexes or self._correct_indexes.get(problem_id, ())
        golds = self._get_gold_letters(options, correct_indexes, order)
        if displayed_order:
            # The question is sent unchanged, so a judge or a custom grader gets the answer unchanged too.
            return row.question, choices, golds if self._has_rule_grader else self._parse_golds(row) or golds
        parts = [row.question, format_options(choices)]
        if not self._benchmark.own_format:
            parts.append(_MULTI_SELECT_INSTRUCTION if self._is_multi_select else _SINGLE_CHOICE_INSTRUCTION)
        return "\n\n".join(parts), choices, golds

    def _get_gold_letters(
        self, options: OptionSet, correct_indexes: tuple[int, ...], order: list[int]
    ) -> list[str]:
        """Return the accepted answers for `correct_indexes`, as letters of the displayed options.

        `order` lists the indexes of `options` as displayed. Normally each correct letter is accepted alone,
        and so is the letter of any option with the same text. In a multi-select file, an answer cell that
        names several options requires all of them, so the result is one answer, such as "AC".
        """
        letters = [OPTION_LETTERS[order.index(index)] for index in correct_indexes]
        is_from_answer_cell = not options.correct_indexes  # Otherwise the options are marked as correct.
        if len(correct_indexes) > 1 and self._is_multi_select and is_from_answer_cell:
            return ["".join(sorted(letters))]
        correct_texts = {options.texts[index] for index in correct_indexes}
        equivalent_letters = [
            OPTION_LETTERS[position]
            for position, index in enumerate(order)
            if options.texts[index] in correct_texts
        ]
        return list(dict.fromkeys(letters + equivalent_letters))


def _make_media_error(location: str, column: str) -> InputError:
    return InputError(
        f"{location}: {format_quoted_list([column])} contains an image or a recording, but only text can be "
        'sent. Set images = "skip" to skip such problems, or images = "ignore" to send only their text.'
    )


def _split_option_answer(row: ParsedRow) -> list[str]:
    """Return the items of `row.answer`. An option's text is not split, even if it looks like a list."""
    answer = cell_to_text(row.answer).strip()
    if answer and row.options and answer in row.options.texts:
        return [answer]
    return gold_answers.split_items(row.answer)


def _format_identity(row: ParsedRow) -> str:
    """Return the text that identifies the question of `row`: its history, question and unshuffled options."""
    if not (row.options or row.history):
        return row.question
    options = row.options.texts if row.options else ()
    if options and find_displayed_order(row.question, options) is not None:
        options = ()
    return "\n".join([*(message.content for message in row.history), row.question, *options])
