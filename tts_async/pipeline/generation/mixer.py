"""Draws the model of each call from an experiment's mix."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tts_async import plugins
from tts_async.config.job import Experiment, Job, Mix
from tts_async.errors import InputError
from tts_async.methods.mixing import Ancestor, Draw, Policy, compute_concentrated_weights, resolve_policy
from tts_async.utils.hashing import draw_stable_uniform


def _build_policy(mix: Mix) -> Policy:
    """Return the policy that implements the `policy`, `weights`, `anneal` or `concentration` of `mix`."""
    if mix.policy:
        return resolve_policy(mix.policy, mix.options)
    if weights := mix.weights:
        return lambda draw: weights
    concentration = mix.concentration or 0.0
    initial, final = mix.anneal or (concentration, concentration)  # At the first and at the last answer.
    return lambda draw: compute_concentrated_weights(draw, initial + (final - initial) * draw.progress)


class Mixer:
    """The source of an experiment's model draws. A single model is treated as a mix with one member."""

    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._mix = job.mixes.get(experiment.model) or Mix(models=(experiment.model,))
        self._experiment = experiment
        self._policy = _build_policy(self._mix)
        self.models = self._mix.models
        self.reads_ancestors = self._mix.policy is not None
        self.has_custom_policy = plugins.is_custom(self._mix.policy or "")

    def draw_model(self, key: int, step: int, slot: int, role: str, parents: Sequence[Ancestor] = ()) -> str:
        """Return the model for the call with `key`, drawn with the policy's weights."""
        if len(self.models) == 1:
            return self.models[0]
        cumulative = list(accumulate(self._compute_weights(step, slot, role, parents)))
        # Seed by key: with one shared generator, the order in which replies arrive would pick the models,
        # and a resumed run would mix differently.
        return self.models[bisect_right(cumulative, draw_stable_uniform(key, "model") * cumulative[-1])]

    def compute_shares(self) -> dict[str, float]:
        """Return each model's expected share of the calls, assuming equal shares under a named policy."""
        experiment = self._experiment
        first_weights = self._compute_weights(1, 0, "answer")
        last_weights = self._compute_weights(experiment.states, experiment.population - 1, "answer")
        # A schedule is linear, so the weights at its two ends determine its mean.
        weights = [first + last for first, last in zip(first_weights, last_weights, strict=True)]
        if self.reads_ancestors:  # The policy's weights depend on the replies.
            weights = [1.0] * len(self.models)
        shares = dict.fromkeys(self.models, 0.0)
        for model, weight in zip(self.models, weights, strict=True):
            shares[model] += weight / sum(weights)
        return shares

    def _compute_weights(
        self, step: int, slot: int, role: str, parents: Sequence[Ancestor] = ()
    ) -> Sequence[float]:
        """Return the policy's weights. Raise InputError if the policy crashes or returns invalid weights."""
        experiment, mix = self._experiment, self._mix
        draw = Draw(
            self.models, step, slot, role, experiment.states, experiment.population, parents, mix.options
        )
        try:
            weights = list(self._policy(draw))
            if len(weights) != len(self.models) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
                raise ValueError(
                    f"the policy returned {weights}. It must return {len(self.models)} finite, "
                    "non-negative weights that are not all 0"
                )
        except Exception as error:
            raise InputError(plugins.describe_exception(error, mix.policy or experiment.model)) from error
        return weights
