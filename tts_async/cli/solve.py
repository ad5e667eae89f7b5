"""Run the `solve` command in the foreground: read its questions and print their solutions."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from tts_async.cli.foreground import finish_command, run_in_foreground
from tts_async.cli.formatting import format_solution
from tts_async.cli.terminal import print_message, print_result
from tts_async.commands.questions import Questions, parse_piped_questions, parse_question_argument
from tts_async.commands.solve import SolveConfig, build_solve_inputs, read_solutions, run_solve_job
from tts_async.config.job import Job
from tts_async.utils.text import decode_text


def read_questions(argument: str) -> Questions:
    """Return the questions that `argument` gives: a question, the path of a file, or `-` for stdin."""
    if argument != "-":
        return parse_question_argument(decode_text(os.fsencode(argument), "The question"))
    if sys.stdin.isatty():
        print_message("Type the question, then press Ctrl-D on a new line.")
    return parse_piped_questions(sys.stdin.buffer.read())


def solve_and_print(
    job: Job, questions: Questions, config: SolveConfig, run_directory: Path | None, *, as_json: bool
) -> None:
    """Answer `questions` with the models of `job`. A batch of questions is always printed as JSON lines."""
    inputs = build_solve_inputs(job, questions, config)
    result = run_in_foreground(lambda options: run_solve_job(inputs, questions, run_directory, options))
    for solution in read_solutions(result, inputs.job, questions):
        if as_json or questions.is_batch:
            print_result(json.dumps(asdict(solution)))  # ASCII JSON contains no terminal control characters.
        elif solution.text is not None:
            print_result(format_solution(solution))
    finish_command(result)
