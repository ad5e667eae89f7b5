"""A job's experiments as the models that the server lists."""

from collections import defaultdict
from collections.abc import Sequence

from tts_async.config.job import Job
from tts_async.errors import InputError
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.session.inputs import reject_extractor


class ServedModel:
    """An experiment that answers requests. It uses only the grader and answer format of its benchmark."""

    def __init__(self, name: str, job: Job, prepared: PreparedExperiment) -> None:
        experiment = prepared.experiment
        benchmark = job.benchmarks[prepared.experiment.benchmark]
        reject_extractor(job, experiment.benchmark, "`serve`")
        if experiment.origin or experiment.is_stored:
            raise InputError(
                f"{job.name}: {name} has a fork, an initial_answer or the method stored, but a request has "
                "no stored state to continue. Serve a job without that [[experiments]] table."
            )
        self.name = name
        self.prepared = prepared
        self.answer_count = experiment.states * experiment.population
        member_names = (*job.get_members(experiment.model), *prepared.named_models)
        self.members = {member_name: job.models[member_name] for member_name in member_names}
        self.is_priced = all(member.usd_per_million for member in self.members.values())
        # If this is true, the prompts do not request a boxed final answer.
        self.own_format = benchmark.own_format or benchmark.builtin not in (None, "imo_answerbench")


def build_served_models(job: Job, experiments: Sequence[PreparedExperiment]) -> dict[str, ServedModel]:
    """Return a served model for each of `experiments`, by its name METHOD/SETTING.

    If several experiments share a name, it refers to the first. Each is also listed under a longer name,
    which appends its variant and its benchmark if these differ among them.
    """
    groups: defaultdict[str, list[PreparedExperiment]] = defaultdict(list)
    for prepared in experiments:
        groups[f"{prepared.experiment.method_name}/{prepared.experiment.model}"].append(prepared)
    experiments_by_name: dict[str, PreparedExperiment] = {}
    for short_name, group in groups.items():
        experiments_by_name[short_name] = group[0]
        has_variants = len({prepared.experiment.variant for prepared in group}) > 1
        has_benchmarks = len({prepared.experiment.benchmark for prepared in group}) > 1
        for prepared in group:
            name = short_name
            if has_variants and prepared.experiment.variant:
                name += "/" + prepared.experiment.variant.replace(" ", ",")
            if has_benchmarks:
                name += "/" + prepared.experiment.benchmark
            experiments_by_name[name] = prepared
    return {name: ServedModel(name, job, prepared) for name, prepared in experiments_by_name.items()}
