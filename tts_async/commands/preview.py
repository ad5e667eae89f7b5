"""Preview each benchmark's first problem as the models will receive it, for `plan` and `check`."""

from collections.abc import Sequence

from tts_async.config.job import get_base_setting
from tts_async.datasets.loader import describe_problem
from tts_async.messages import Message
from tts_async.pipeline.generation.dry_run import render_first_request
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.grading.gold_check import check_gold_answers
from tts_async.session.inputs import JobInputs
from tts_async.utils.text import format_count

_MAX_PROMPTS_PER_BENCHMARK = 4


async def preview_problems(inputs: JobInputs, experiments: Sequence[PreparedExperiment]) -> list[str]:
    """Return text blocks for each benchmark: its first problem's prompts, then notes on its file."""
    blocks = []
    for name in dict.fromkeys(prepared.experiment.benchmark for prepared in experiments):
        if name not in inputs.problems:
            blocks.append(f"{name} is not downloaded yet. `tts-async check` shows its first problem.")
            continue
        problem, benchmark = inputs.problems[name][0], inputs.job.benchmarks[name]
        # The experiments and models that receive each distinct prompt. The inner dict is an ordered set.
        recipients_by_prompt: dict[tuple[Message, ...], dict[str, None]] = {}
        for prepared in experiments:
            # A fork starts after the first state, so it never sends this prompt.
            if prepared.experiment.benchmark == name and not prepared.experiment.fork:
                for model, messages in (await render_first_request(prepared, problem)).items():
                    recipient = "/".join(filter(None, (prepared.experiment.name, get_base_setting(model))))
                    recipients_by_prompt.setdefault(tuple(messages), {})[recipient] = None
        prompts = [
            describe_problem(problem, benchmark, messages, ", ".join(recipients))
            for messages, recipients in recipients_by_prompt.items()
        ]
        blocks += prompts[:_MAX_PROMPTS_PER_BENCHMARK] or [describe_problem(problem, benchmark)]
        if omitted := prompts[_MAX_PROMPTS_PER_BENCHMARK:]:
            blocks.append(f"This problem is also sent with {format_count(len(omitted), 'other prompt')}.")
        if notes := inputs.format_notes(name):
            blocks.append("\n".join(notes))
        if warning := await check_gold_answers(benchmark.grader_name, inputs.problems[name]):
            blocks.append(warning)
    return blocks
