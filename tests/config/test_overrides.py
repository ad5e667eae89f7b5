"""`--set`, and sweeps of `weights` and `states`."""

import pytest

from tts_async import InputError
from tts_async.config.loader import load_job
from tts_async.pipeline.runner import run_job, run_stages
from tts_async.session.inputs import read_inputs


def test_overrides_replace_and_add_settings(harness):
    overrides = ["seeds=5", "models.a.name=org/m-1.5", 'models."a".top_p=0.5', "experiments[0].states=9"]
    job = load_job(harness.job_path, overrides=overrides)
    assert (job.experiments[0].seeds, job.experiments[0].states) == (5, 9)
    assert (job.models["a"].name, job.models["a"].top_p) == ("org/m-1.5", 0.5)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("seeds", "Write KEY=VALUE"),
        ("models..a=1", "Write KEY=VALUE"),
        ("experiments.states=2", r"experiments\[0\]\.states"),
        ("experiments[1].states=2", "has 1 items"),
        ("seeds.x=1", "not a table"),
        ("mixes.mix.models=[a, b]", "not valid TOML"),
        ("seed=2", r"(?s)Did you mean seeds.*--set for: seed"),
    ],
)
def test_invalid_override_is_rejected(harness, assignment, message):
    with pytest.raises(InputError, match=message):
        load_job(harness.job_path, overrides=[assignment])


@pytest.mark.slow
async def test_later_commands_keep_overrides_and_store_no_credential(harness):
    secret = "sk-0123456789abcdefABCDEF"
    overrides = ["models.a.temperature=0.5", f"models.b.extra_body.api_key={secret}"]
    await run_job(
        read_inputs(load_job(harness.job_path, overrides=overrides)), harness.run_directory, "generate"
    )
    run = (await run_stages(harness.run_directory, "grade")).run
    assert run.manifest.job.models["a"].temperature == 0.5
    assert secret not in (harness.run_directory / "manifest.json").read_text()


def test_weights_sweep_derives_one_mix_per_point(harness):
    experiment = 'method = "direct"\nweights = [[1, 1], [3, 0.5]]'
    harness.write_job(models='["mix"]', mix="weights = [1, 1]", experiment=experiment)
    job = load_job(harness.job_path)
    weights = {experiment.model: job.mixes[experiment.model].weights for experiment in job.experiments}
    assert weights == {"mix": (1, 1), "mix@w3-0.5": (3, 0.5)}
    harness.edit_job("[3, 0.5]", "[3]")
    with pytest.raises(InputError, match=r"weights: Each list needs 2 numbers"):
        load_job(harness.job_path)


async def test_states_sweep_repeats_only_what_depends_on_length(harness):
    experiment = 'method = "self_refine"\nstates = [2, 4]'
    harness.write_job(models='["a", "mix"]', mix="anneal = [0, 1]", experiment=experiment)
    run = (await harness.run_job()).run
    assert dict(run.answers().group_by("model").len().collect().rows()) == {"a": 4, "mix@s2": 2, "mix@s4": 4}
