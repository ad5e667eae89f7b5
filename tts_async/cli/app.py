"""The commands and their options. A command's docstring is its `--help` text.

Each command imports its dependencies when it is called, so that `--help` and `status` start quickly.
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tts_async.cli.terminal import ask_confirmation, print_message, print_result
from tts_async.errors import InputError

if TYPE_CHECKING:
    from tts_async.config.job import Job

app = typer.Typer(
    help="Run sequential test-time scaling experiments, and find the attractors they get stuck in.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # They would print local variables, including API keys.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

DEFAULT_JOB_PATH = Path("job.toml")

# Typer reads these annotations at run time, so they cannot be `type` aliases.
JobArgument = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
RunDirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The run directory.")]
OutOption = Annotated[
    Path | None, Option(metavar="DIR", help="The run directory. [default: a directory under runs/]")
]
EndpointOption = Annotated[
    str | None,
    Option(
        metavar="URL[,URL...]",
        help="Replace the job's model with the models of these servers. The first is the primary.",
    ),
]
OverrideOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting of the job, as in seeds=5. Repeatable."),
]
StoredOption = Annotated[
    bool, Option("--stored", help="Use the settings stored in the run instead of rereading its job file.")
]
RayOption = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run the analysis on this Ray cluster. 'local' starts a local cluster."),
]
ShardOption = Annotated[
    str | None, Option(metavar="I/N", help="Split the problems into N shards and run shard I, from 1 to N.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
PortOption = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 selects a free port.")]
BenchmarkFilter = Annotated[str | None, Option(metavar="NAME", help="Select this benchmark.")]
MethodFilter = Annotated[str | None, Option(metavar="NAME", help="Select this method.")]
VariantFilter = Annotated[
    str | None, Option(metavar="LABEL", help="Select this variant of the method, such as 'N=12 K=3'.")
]
ModelFilter = Annotated[str | None, Option(metavar="NAME", help="Select this model or mix.")]
SeedFilter = Annotated[int | None, Option(metavar="N", help="Select this seed. Seeds start at 0.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_result(f"tts-async {version('tts-async')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass  # Typer needs only the signature. A docstring here would be help text.


def _load_job(path: Path, endpoint: str | None, overrides: list[str] | None) -> Job:
    from tts_async.config.loader import load_job

    return _apply_endpoint_option(load_job(path, overrides=overrides or ()), endpoint)


def _apply_endpoint_option(job: Job, endpoint: str | None) -> Job:
    """Return `job` with the models of the comma-separated servers in `endpoint`, if it is given."""
    if not endpoint:
        return job
    import uvloop

    from tts_async.commands.discover import bind_job_to_servers

    return uvloop.run(bind_job_to_servers(job, endpoint.split(","), print_message))


def _print_next_command(message: str, command: str, run_directory: Path) -> None:
    print_message(f"{message} Next: tts-async {command} {shlex.quote(str(run_directory))}")


@app.command()
def run(
    job: JobArgument = DEFAULT_JOB_PATH,
    out: OutOption = None,
    endpoint: EndpointOption = None,
    overrides: OverrideOption = None,
    ray: RayOption = None,
    shard: ShardOption = None,
) -> None:
    """Run a job: generate, grade, analyze and report.

    Repeat the command to resume an interrupted run. Stored replies are not requested again.
    """
    from tts_async.cli.foreground import execute_job

    execute_job(_load_job(job, endpoint, overrides), out, ray_address=ray, shard_text=shard)


@app.command()
def generate(
    job: JobArgument = DEFAULT_JOB_PATH,
    out: OutOption = None,
    endpoint: EndpointOption = None,
    overrides: OverrideOption = None,
    shard: ShardOption = None,
) -> None:
    """Generate a job's missing answers, without grading them."""
    from tts_async.cli.foreground import execute_job

    stored_run = execute_job(_load_job(job, endpoint, overrides), out, until="generate", shard_text=shard)
    if stored_run.manifest.shards:
        print_message(
            f"All answers of shard {shard} are in {stored_run.directory}. "
            "Next: tts-async merge DIR... --out DIR"
        )
    else:
        _print_next_command("All answers are stored.", "analyze", stored_run.directory)


@app.command()
def grade(directory: RunDirectoryArgument, stored: StoredOption = False) -> None:
    """Grade the answers of a run.

    The job file is read again, so edits to graders and gold answers take effect.
    """
    from tts_async.cli.foreground import execute_stages
    from tts_async.cli.formatting import format_grade_counts

    print_result(format_grade_counts(execute_stages(directory, "grade", use_stored_settings=stored)))
    _print_next_command("Grading is complete.", "report", directory)


@app.command()
def analyze(directory: RunDirectoryArgument, stored: StoredOption = False, ray: RayOption = None) -> None:
    """Find the attractors of a run and compute its metrics.

    The answers are first graded, embedded and clustered if necessary.
    """
    from tts_async.cli.foreground import execute_stages

    execute_stages(directory, "analyze", use_stored_settings=stored, ray_address=ray)
    _print_next_command("The analysis is complete.", "report", directory)


@app.command()
def report(
    directory: RunDirectoryArgument,
    problem: Annotated[
        str | None, Option(metavar="ID", help="Write a page with every answer to this problem instead.")
    ] = None,
) -> None:
    """Write a run's report.html, tables and figures.

    This calls no model, and works while the run is in progress.
    """
    from tts_async.cli.foreground import run_in_foreground
    from tts_async.commands.report import update_report

    result = run_in_foreground(lambda options: update_report(directory, problem, options))
    print_result(f"Report: {result.report_path}")


@app.command()
def view(
    directory: RunDirectoryArgument,
    port: PortOption = 8200,
    host: Annotated[
        str, Option(help="The address to listen on. A non-loopback address requires an access token.")
    ] = "127.0.0.1",
    token: Annotated[
        bool, Option("--token", help="Use an access token on loopback too, for other users or a proxy.")
    ] = False,
    interim: Annotated[
        bool, Option(help="In the background, analyze the answers that the run has not analyzed yet.")
    ] = True,
) -> None:
    """Browse a run in a web browser.

    This calls no model, does not modify the run, and works while the run is in progress.
    """
    from tts_async.cli.view import create_viewer_address, view_run

    view_run(directory, create_viewer_address(host, port, token=token), interim=interim)


@app.command()
def compare(
    directory: RunDirectoryArgument,
    a: Annotated[str, Argument(metavar="A", help="Parts of an experiment's name, such as rsa/mix.")],
    b: Annotated[str, Argument(metavar="B", help="The baseline to compare A with, such as rsa/oss.")],
) -> None:
    """Compare two experiments, models, methods or prompts.

    The differences are paired by problem.
    """
    from tts_async.cli.foreground import run_in_foreground
    from tts_async.cli.formatting import format_summary
    from tts_async.commands.compare import summarize_comparison
    from tts_async.pipeline.runner import run_offline

    run_in_foreground(lambda options: run_offline(directory, "analyze", options))
    print_result(format_summary(summarize_comparison(directory, a, b)))


@app.command()
def check(
    job: JobArgument = DEFAULT_JOB_PATH, endpoint: EndpointOption = None, overrides: OverrideOption = None
) -> None:
    """Test a job's API keys, models, context lengths and sampling.

    This makes a few short calls to each model.
    """
    import uvloop

    from tts_async.cli.formatting import format_check_results
    from tts_async.commands.check import check_job

    loaded_job = _load_job(job, endpoint, overrides)
    results = uvloop.run(check_job(loaded_job, on_preview=lambda block: print_result(f"{block}\n")))
    print_result(format_check_results(results))
    if failed_count := sum(result.verdict == "FAIL" for result in results):
        raise InputError(f"{failed_count} of {len(results)} checks failed.")


@app.command()
def plan(
    job: JobArgument = DEFAULT_JOB_PATH,
    pilot: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Take reply lengths and speeds from this run. [default: the job's run, if it exists]",
        ),
    ] = None,
    endpoint: EndpointOption = None,
    overrides: OverrideOption = None,
    gain: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            help="From the pilot, estimate the problems and seeds needed to detect this gain in accuracy, "
            "or in net win rate for scores, in percentage points.",
        ),
    ] = None,
    between: Annotated[
        tuple[str, str] | None,
        Option(
            metavar="A B",
            help="The experiments that --gain compares, named as for compare. "
            "[default: a mix and its primary]",
        ),
    ] = None,
) -> None:
    """Estimate a job's calls, tokens, cost and time.

    This calls no model. It also prints each benchmark's first problem as it will be sent.
    """
    import uvloop

    from tts_async.cli.formatting import format_plan
    from tts_async.commands.plan import plan_job
    from tts_async.commands.sample_size import TargetGain

    if between and gain is None:
        raise InputError("--between requires the gain to detect, such as --gain 5.")
    target_gain = None if gain is None else TargetGain(gain, between)
    loaded_job = _load_job(job, endpoint, overrides)
    print_result(format_plan(uvloop.run(plan_job(loaded_job, pilot, target_gain))))


@app.command()
def status(
    directory: RunDirectoryArgument,
    json: JsonOption = False,
    analyze: Annotated[
        bool,
        Option(
            "--analyze", help="First analyse the stored answers, to see if the main comparison is decided."
        ),
    ] = False,
) -> None:
    """Show a run's progress, spend and failures.

    This works while the run is in progress.
    """
    from json import dumps

    from tts_async.cli.status_text import format_status
    from tts_async.commands.status import describe_stored_decision, get_run_status

    if analyze:
        from tts_async.cli.foreground import run_in_foreground
        from tts_async.pipeline.runner import run_offline

        run_in_foreground(lambda options: run_offline(directory, "analyze", options))
    run_status = get_run_status(directory)
    decision = describe_stored_decision(directory, run_status)
    text = "\n".join(filter(None, [format_status(run_status), decision]))
    print_result(dumps(run_status | {"decision": decision}, indent=2) if json else text)


@app.command()
def show(
    directory: RunDirectoryArgument,
    problem: Annotated[str | None, Option(metavar="ID", help="Select this problem.")] = None,
    benchmark: BenchmarkFilter = None,
    method: MethodFilter = None,
    variant: VariantFilter = None,
    model: ModelFilter = None,
    seed: SeedFilter = None,
    step: Annotated[int | None, Option(metavar="N", help="Print only this state. States start at 1.")] = None,
    json: JsonOption = False,
) -> None:
    """Print one trajectory with its exact prompts and replies.

    If several trajectories match the options, the first is printed.
    """
    import uvloop

    from tts_async.cli.formatting import format_trajectory
    from tts_async.commands.show import find_trajectory

    filters = {"benchmark": benchmark, "method": method, "variant": variant, "model": model}
    trajectory = uvloop.run(find_trajectory(directory, filters | {"problem": problem, "seed": seed}, step))
    if trajectory.match_count > 1:
        print_message(
            f"Showing the first of {trajectory.match_count:,} matching trajectories. See --help for filters."
        )
    print_result(trajectory.to_json() if json else format_trajectory(trajectory))


@app.command()
def export(
    directory: RunDirectoryArgument,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The .jsonl or .parquet file to write. [default: DIR-answers.jsonl or DIR-calls.jsonl]",
        ),
    ] = None,
    calls: Annotated[
        bool, Option("--calls", help="Export every generation call, with its exact messages.")
    ] = False,
    correct: Annotated[bool, Option("--correct", help="Export only rows that were graded correct.")] = False,
    benchmark: BenchmarkFilter = None,
    method: MethodFilter = None,
    variant: VariantFilter = None,
    model: ModelFilter = None,
    seed: SeedFilter = None,
) -> None:
    """Write a run's answers or calls to a JSONL or Parquet file.

    By default, the file has one row per finished trajectory, with the answer that its method selected.
    """
    import uvloop

    from tts_async.cli.formatting import format_export_result
    from tts_async.commands.export import export_run

    out = out or Path(f"{directory.resolve().name}-{'calls' if calls else 'answers'}.jsonl")
    filters = {"benchmark": benchmark, "method": method, "variant": variant, "model": model, "seed": seed}
    result = uvloop.run(export_run(directory, out, filters, calls=calls, correct=correct))
    print_message(format_export_result(result, out, calls=calls))


@app.command()
def merge(
    directories: Annotated[
        list[Path], Argument(metavar="DIR...", help="The run directories to merge. They are not modified.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new directory, or an existing run to add to.")],
) -> None:
    """Merge several runs, such as shards, into one.

    Repeating a merge is safe.
    """
    from tts_async.commands.merge import merge_runs

    _print_next_command("\n".join(merge_runs(directories, out)), "analyze", out)


@app.command()
def drop(
    directory: RunDirectoryArgument,
    experiment: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Drop the experiments whose names have these parts, such as rsa/mix."),
    ] = None,
    model: Annotated[
        list[str] | None, Option(metavar="NAME", help="Drop every experiment that uses this model or mix.")
    ] = None,
    problem: Annotated[
        list[str] | None, Option(metavar="ID", help="Drop this problem, given as ID or BENCHMARK/ID.")
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    undo: Annotated[bool, Option("--undo", help="Restore the rows of the most recent drop.")] = False,
) -> None:
    """Remove experiments, models or problems from a run.

    Their names can then be reused. Their replies are moved to a subdirectory, not deleted.
    """
    from tts_async.commands.drop import DropSelection, describe_groups, drop_groups, find_groups, undo_drop

    if undo and (experiment or model or problem):
        raise InputError(
            "--undo restores all of the most recent drop. Remove --experiment, --model and --problem."
        )
    if undo:
        _print_next_command("\n".join(undo_drop(directory)), "analyze", directory)
        return
    groups = find_groups(directory, DropSelection(experiment or (), model or (), problem or ()))
    print_message(describe_groups(groups))
    if not (yes or ask_confirmation("Drop them?")):
        raise InputError("Nothing was dropped. To skip the confirmation, add --yes.")
    print_message(
        f"Moved to {drop_groups(directory, groups)}. A job that still includes them will generate and pay "
        "for them again."
    )
    print_message(f"To restore them: tts-async drop {shlex.quote(str(directory))} --undo")


@app.command("import")
def import_(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, directories or globs.")],
    out: OutOption = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="FIELD=COLUMN", help="Read a field from this column, such as text=response."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set a key of [analysis], such as analysis.eps0=0.2."),
    ] = None,
    primary: Annotated[
        str | None, Option(metavar="MODEL", help="The primary model of the mixes that include it.")
    ] = None,
    report: Annotated[bool, Option(help="Analyze the run, write its report and print the findings.")] = True,
) -> None:
    """Import another tool's trajectories, and report on them.

    This reads the output of inspect_ai, lm-eval, OpenEvolve and ShinkaEvolve, and tables with one row per
    answer. It calls no model.
    """
    from tts_async.cli.import_command import import_and_report

    import_and_report(
        paths,
        out,
        column_pairs=column or [],
        assignments=assignments or [],
        primary=primary,
        write_report=report,
    )


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="[DIR]", help="The directory to write to.")] = Path(),
) -> None:
    """Create a study directory with a commented job.toml.

    The example jobs and the default prompts are copied there too.
    """
    from tts_async.commands.init import write_project

    change_directory = "" if directory == Path() else f"cd {shlex.quote(str(directory))} && "
    print_message(f"Wrote {write_project(directory)}, and the directories jobs/ and prompts/ next to it.")
    print_message(f"Edit it to name your models and problems. Next: {change_directory}tts-async plan")


@app.command()
def serve(
    job: JobArgument = DEFAULT_JOB_PATH,
    port: PortOption = 8100,
    host: Annotated[
        str,
        Option(help="The address to listen on. A non-loopback address requires a key in TTS_ASYNC_API_KEY."),
    ] = "127.0.0.1",
    budget: Annotated[
        float | None,
        Option(
            metavar="USD", help="The total spending limit, across restarts. [default: the job's budget_usd]"
        ),
    ] = None,
    request_budget: Annotated[
        float | None, Option(metavar="USD", help="The spending limit per request.")
    ] = None,
    deadline: Annotated[float | None, Option(metavar="SECONDS", help="The time limit per request.")] = None,
    max_requests: Annotated[
        int, Option(min=1, help="The limit on concurrent requests. Further requests get HTTP 429.")
    ] = 1024,
    store: Annotated[bool, Option("--store", help="Store the questions and replies as a run.")] = False,
    out: OutOption = None,
    endpoint: EndpointOption = None,
    overrides: OverrideOption = None,
) -> None:
    """Serve a job's experiments through an OpenAI-compatible API.

    Each experiment is listed as a model named METHOD/MODEL, such as rsa/mix.
    """
    from tts_async.cli.serve import serve_job
    from tts_async.server.service import ServerSettings

    loaded_job = _load_job(job, endpoint, overrides)
    directory = out or Path("runs") / f"serve-{loaded_job.name}"
    settings = ServerSettings(directory, budget, request_budget, deadline, max_requests, store)
    serve_job(loaded_job, host, port, settings)


@app.command()
def solve(
    question: Annotated[
        str, Argument(metavar="QUESTION", help="A question, a file of questions, or '-' to read stdin.")
    ] = "-",
    job: Annotated[
        Path, Option(metavar="FILE", help="The job file that defines the models.")
    ] = DEFAULT_JOB_PATH,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model or mix to use. [default: an annealed mix]")
    ] = None,
    method: Annotated[str, Option(metavar="NAME", help="The method to use.")] = "rsa",
    states: Annotated[
        int | None, Option(metavar="T", help="The number of states. [default: the method's]")
    ] = None,
    population: Annotated[
        int | None, Option(metavar="N", help="The number of answers per state. [default: the method's]")
    ] = None,
    parents: Annotated[
        int | None, Option(metavar="K", help="The number of parents per answer. [default: the method's]")
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            min=0,
            metavar="USD",
            help="The spending limit. [default for priced models: 1, or the job's budget_usd if lower]",
        ),
    ] = None,
    json: JsonOption = False,
    out: OutOption = None,
    endpoint: EndpointOption = None,
) -> None:
    """Answer a question, or a file of questions, with a job's models.

    For a file of questions, one line of JSON is printed per question.
    """
    from tts_async.cli.solve import read_questions, solve_and_print
    from tts_async.commands.solve import SolveConfig, load_models

    config = SolveConfig(method, model, states, population, parents, budget)
    loaded_job = _apply_endpoint_option(load_models(job), endpoint)
    solve_and_print(loaded_job, read_questions(question), config, out, as_json=json)
