"""The downloadable built-in benchmarks: their URLs, checksums and readers.

The readers of IMO-AnswerBench (Luong et al., 2025) and AMO-Bench-P (An et al., 2025) are here. Those of ARC
and Reasoning Gym are in `arc` and `games`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from tts_async.datasets import arc
from tts_async.datasets.cells import cell_to_text, parse_gold_answer, parse_question
from tts_async.datasets.code import read_code_problems
from tts_async.datasets.columns import ColumnSpec
from tts_async.datasets.download import Download
from tts_async.datasets.file_readers import read_rows
from tts_async.datasets.games import read_games
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError

# The published row algebra-036 lacks the closing quote of its question, so its answer is read as "Algebra".
_LINE_WITH_MISSING_QUOTE = ',"$Y(x)=A+\\frac{B}{x}-x$",Algebra,'
# A spreadsheet converted the answer of geometry-004 to a date. The first edition has the correct value.
_CORRECTED_GOLDS = {("imo-bench-geometry-004", "45752"): "4, 5"}


def _insert_missing_quote(line: str) -> str:
    return f'"{line}' if line.startswith(_LINE_WITH_MISSING_QUOTE) else line


def read_imo(benchmark_name: str, path: Path) -> Iterator[Problem]:
    """Yield the problems of the IMO-AnswerBench CSV file at `path`, with its two corrupt rows corrected."""
    topic_columns = ("Category", "Subcategory", "Source")
    spec = ColumnSpec.from_fixed_names("Problem ID", "Problem", "Short Answer", optional=topic_columns)
    for location, row in read_rows(path, spec, fix_line=_insert_missing_quote):
        problem_id = cell_to_text(row["Problem ID"]).strip()
        gold = parse_gold_answer(row["Short Answer"])
        gold = _CORRECTED_GOLDS.get((problem_id, gold or ""), gold)
        question = parse_question(row["Problem"], location)
        topics = {column: cell_to_text(row[column]).strip() for column in topic_columns if column in row}
        yield Problem(benchmark_name, problem_id, question, gold, columns=topics)


def read_amo(benchmark_name: str, path: Path) -> Iterator[Problem]:
    """Yield the problems of the AMO-Bench file at `path` that belong to AMO-Bench-P."""
    spec = ColumnSpec.from_fixed_names("question_id", "prompt", "answer", "answer_type")
    for location, row in read_rows(path, spec):
        answer_type = row["answer_type"]
        if answer_type == "description":  # AMO-Bench-P excludes these, because no rule can grade them.
            continue
        problem_id = cell_to_text(row["question_id"])
        if not problem_id.isdecimal():
            raise InputError(f"{location}: question_id is {problem_id!r}. It must be an integer.")
        yield Problem(
            benchmark_name,
            problem_id,
            parse_question(row["prompt"], location),
            cell_to_text(row["answer"]),
            own_format=True,
            details=orjson.dumps({"answer_type": answer_type, "question_id": int(problem_id)}).decode(),
            columns={"answer_type": answer_type},
        )


@dataclass(frozen=True)
class BuiltinBenchmark:
    """A published benchmark: its reader, its file and its size."""

    read_problems: Callable[[str, Path], Iterator[Problem]]
    download: Download
    # These two let `plan` estimate costs without downloading the file. The length is in characters.
    problem_count: int
    mean_question_length: float
    # GitHub does not guarantee byte-identical archives, so ARC's tasks are hashed instead of their zip file.
    tasks_sha256: str | None = None

    def fetch_file(self) -> Path:
        """Return the path of the verified file, downloading it unless it is cached."""
        path = self.download.fetch()
        with suppress(InputError):  # The archive is unreadable.
            if not self.tasks_sha256 or arc.hash_tasks(path) == self.tasks_sha256:
                return path
        path.unlink()
        raise self.download.make_error("does not contain tasks with the expected SHA-256")


BUILTINS = {
    "imo_answerbench": BuiltinBenchmark(
        read_imo,
        Download(
            "https://raw.githubusercontent.com/google-deepmind/superhuman/"
            "a02069ef66dbae4c5b0713ba0dc144a35375558f/imobench/answerbench_v2.csv",
            "imo_answerbench.csv",
            "275877a9d988d85278fad3a5f8a41d7f83393a60bf259531ec0a5161e6b21cf9",
        ),
        problem_count=400,
        mean_question_length=341,
    ),
    "amo_bench": BuiltinBenchmark(
        read_amo,
        Download(
            "https://huggingface.co/datasets/meituan-longcat/AMO-Bench/resolve/"
            "2f422616c25d862984408fbbfaed63a961e8e025/data/test-00000-of-00001.parquet",
            "amo_bench.parquet",
            "eb08f5239c0cc092e13552c31e505a7fdb8e8140aa8e227beedd62fc442cde58",
        ),
        problem_count=39,
        mean_question_length=915,
    ),
    "reasoning_gym_games": BuiltinBenchmark(
        read_games,
        Download(
            "https://raw.githubusercontent.com/HyperPotatoNeo/RSA/"
            "537ec6065f21a5d128a164d14c0de6f4ed79de1f/data/rg_games/test.parquet",
            "reasoning_gym_games.parquet",
            "3e760b3e0a1d4ddddd7481d58f5215fc86986432aacb3099cc0c5625219c327c",
        ),
        problem_count=100,
        mean_question_length=759,
    ),
    "humaneval": BuiltinBenchmark(
        read_code_problems,
        Download(
            "https://raw.githubusercontent.com/openai/human-eval/"
            "b9453e8f1865df0a0057a1383767caa400acfbcf/data/HumanEval.jsonl.gz",
            "humaneval.jsonl.gz",
            "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
        ),
        problem_count=164,
        mean_question_length=526,
    ),
    "humaneval_plus": BuiltinBenchmark(
        read_code_problems,
        Download(
            "https://raw.githubusercontent.com/evalplus/humanevalplus_release/"
            "200defce9e3429d28ca215b6dd061c0f7f31c18b/HumanEvalPlus.jsonl.gz",
            "humaneval_plus.jsonl.gz",
            "272720b90ac375502c8ed23cd791c2a93dfb22a911641a494da74a426c09f101",
        ),
        problem_count=164,
        mean_question_length=526,
    ),
    "mbpp_plus": BuiltinBenchmark(
        read_code_problems,
        Download(
            "https://raw.githubusercontent.com/evalplus/mbppplus_release/"
            "dadf43da556a00f7bacd71cb154f2932757d9144/MbppPlus.jsonl.gz",
            "mbpp_plus.jsonl.gz",
            "af43697e8791c4c149bdfd6b489d8b5412507551ac20e28a439f650b8225db63",
        ),
        problem_count=378,
        mean_question_length=250,
    ),
    # The problems that the sixth release added. The other releases are files of the same dataset.
    "livecodebench": BuiltinBenchmark(
        read_code_problems,
        Download(
            "https://huggingface.co/datasets/livecodebench/code_generation_lite/resolve/"
            "0fe84c3912ea0c4d4a78037083943e8f0c4dd505/test6.jsonl",
            "livecodebench.jsonl",
            "bb4c364f71921c4495a6ad15abe1a927350b720009f4933e2e71f8af0f6fd1f5",
        ),
        problem_count=175,
        mean_question_length=1500,
    ),
    "arc_agi_1": BuiltinBenchmark(
        arc.read_arc,
        Download(
            "https://github.com/fchollet/ARC-AGI/archive/399030444e0ab0cc8b4e199870fb20b863846f34.zip",
            "arc_agi_1.zip",
            sha256=None,
        ),
        problem_count=400,
        mean_question_length=4019,
        tasks_sha256="134269cc5569e49fb8ee06a8c197714e90eb474b82e7db2bdf06cbd2ede80bd6",
    ),
}
