"""The default grader's agreement with the labels of published model responses.

Clone the repositories in `SOURCES` into one directory, each under its own name, and pass that directory. Only
their git objects are read, at the listed commits, so bare clones are enough.
"""

import argparse
import io
import re
import subprocess
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks.harness import print_table
from tts_async.datasets.problem import Problem
from tts_async.graders.choice import Auto


class Response(NamedTuple):
    problem: Problem
    text: str
    label: bool


# Takes a regular expression for paths, and yields the content of each matching file.
type FileReader = Callable[[str], Iterator[bytes]]


def read_gsm8k(read_files: FileReader) -> Iterator[Response]:
    """The gold answer is the file's whole worked solution."""
    (content,) = read_files(r".*/example_model_solutions\.jsonl")
    for row in map(orjson.loads, content.splitlines()):
        problem = Problem("", "", row.pop("question"), row.pop("ground_truth"))
        yield from (Response(problem, sample["solution"], sample["is_correct"]) for sample in row.values())


def read_big_bench_hard(read_files: FileReader) -> Iterator[Response]:
    """The label is the benchmark's rule: the text after the last "the answer is" equals the target."""
    for content in read_files(r".*/code-davinci-002-cot/.*\.json"):
        for row in orjson.loads(content)["outputs"]:
            question = row["input"].rpartition("\nQ: ")[2].rpartition("\nA:")[0]
            stated = row["prediction"].rpartition("the answer is ")[2].strip().removesuffix(".")
            yield Response(
                Problem("", "", question, row["target"]), row["prediction"], stated == row["target"]
            )


def read_gaokao(read_files: FileReader) -> Iterator[Response]:
    """The label is whether the published extracted answer equals the key."""
    for content in read_files(r"Results/gpt_4_0314_obj/.*MCQs\.json"):
        for row in orjson.loads(content)["example"]:
            if len(row["standard_answer"]) > 1:  # A passage with several questions.
                continue
            gold, extracted = (
                "".join(row[name]).replace(" ", "") for name in ("standard_answer", "model_answer")
            )
            yield Response(Problem("", "", row["question"], gold), row["model_output"], gold == extracted)


def read_deepseek_math(read_files: FileReader) -> Iterator[Response]:
    """DeepSeekMath-RL on MATH, labelled by that repository's grader. `answer` lists the solution's boxes."""
    (content,) = read_files(r"evaluation/outputs\.zip")
    path = "outputs/DeepSeekMath-RL/math-test/results/cot/predictions.json"
    for row in orjson.loads(zipfile.ZipFile(io.BytesIO(content)).read(path)):
        problem = Problem("", "", row["messages"][0]["content"], ", ".join(dict.fromkeys(row["answer"])))
        yield Response(problem, row["model_output"], bool(row["accuracy"]))


SOURCES = {
    "openai/grade-school-math": ("3101c7d5072418e28b9008a6636bde82a006892c", read_gsm8k),
    "suzgunmirac/BIG-Bench-Hard": ("9ee07bd481feebf959a6b59d61ea57bdcf30964d", read_big_bench_hard),
    "OpenLMLab/GAOKAO-Bench": ("6dbb24f8d8439041e5431c4c184a582182a6ce9c", read_gaokao),
    "deepseek-ai/DeepSeek-Math": ("b8b0f8ce093d80bf8e9a641e44142f06d092c305", read_deepseek_math),
}


def make_file_reader(repository: Path, commit: str) -> FileReader:
    def read_files(pattern: str) -> Iterator[bytes]:
        paths = subprocess.check_output(
            ["git", "ls-tree", "-r", "--name-only", commit], cwd=repository, text=True
        )
        for path in filter(re.compile(pattern).fullmatch, paths.splitlines()):
            yield subprocess.check_output(["git", "show", f"{commit}:{path}"], cwd=repository)

    return read_files


def measure_agreement(responses: Iterator[Response], *, show_disagreements: bool) -> list[object]:
    """Return the number of `responses`, and of those that agree with, pass against and fail their label."""
    grader, counts = Auto(), Counter[tuple[bool, bool]]()
    for problem, text, label in responses:
        final = grader.for_problem(problem).extract(text, "stop")
        verdict = bool(final and grader.is_correct(final, problem))
        counts[verdict, label] += 1
        if verdict != label and show_disagreements:
            gold = (problem.gold or "")[-70:]
            print(f"{'passed' if verdict else 'failed'} {final!r:.90} for {gold!r}: {text[-40:]!r}")
    agreement_count = counts[True, True] + counts[False, False]
    agreement = f"{agreement_count:,} ({agreement_count / counts.total():.1%})"
    return [f"{counts.total():,}", agreement, counts[True, False], counts[False, True]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", default="", help="a part of one source's name")
    parser.add_argument("--disagreements", action="store_true", help="print each disagreement")
    options = parser.parse_args()
    rows = []
    for name, (commit, read_responses) in SOURCES.items():
        if options.only in name:
            responses = read_responses(make_file_reader(options.directory / name.partition("/")[2], commit))
            rows.append([name, *measure_agreement(responses, show_disagreements=options.disagreements)])
    columns = ["Source", "Responses", "Agree", "Passed, labelled incorrect", "Failed, labelled correct"]
    print_table("The `auto` grader on published responses.", columns, rows)


if __name__ == "__main__":
    main()
