"""Inputs for `find_attractors`: the solved reference cases, and a builder for chains."""

import json
from pathlib import Path

CASES = list(map(json.loads, (Path(__file__).parents[2] / "cases/attractors.jsonl").read_text().splitlines()))


def make_chain_group(*trajectories):
    """Return the labels and parents of `trajectories` (sequences of labels). `.` is an empty reply."""
    labels, parents = [], []
    for trajectory in trajectories:
        for step, label in enumerate(trajectory):
            parents.append([len(labels) - 1] if step else [])
            labels.append(None if label == "." else label)
    return labels, parents
