"""A slow, literal implementation of the attractor definition, used as a test oracle."""

from collections import Counter
from fractions import Fraction
from itertools import combinations
from math import lcm

import numpy as np


def search_brute_force(labels, parents, rule, eps0=0.1, eps1=0.1, other_clusters=0):
    eps0, eps1 = Fraction(str(eps0)), Fraction(str(eps1))
    names = sorted({label for label in labels if label is not None})
    satisfies_rule = (
        _make_pooled_check(labels, parents, eps0)
        if rule == "pooled"
        else _make_per_cluster_check(labels, parents, eps0, eps1)
    )
    attractors = set()
    for size in range(1, len(names) + 1):
        for subset in map(frozenset, combinations(names, size)):
            is_candidate = sum(label in subset for label in labels) >= 10 and 10 * size < 6 * (
                len(names) + other_clusters
            )
            if (
                is_candidate
                and not any(smaller < subset for smaller in attractors)
                and satisfies_rule(subset)
            ):
                attractors.add(subset)
    return attractors


def _make_pooled_check(labels, parents, eps0):
    def satisfies_rule(subset):
        child_labels = [
            label
            for label, indices in zip(labels, parents, strict=True)
            if any(labels[parent] in subset for parent in indices)
        ]
        return (
            bool(child_labels)
            and Fraction(sum(label not in subset for label in child_labels), len(child_labels)) < eps0
        )

    return satisfies_rule


def _make_per_cluster_check(labels, parents, eps0, eps1):
    rows = {label: Counter() for label in labels}
    for child, indices in enumerate(parents):
        for parent in indices:
            rows[labels[parent]][labels[child]] += 1
    rows = {label: row or Counter([label]) for label, row in rows.items()}
    scale = lcm(*(row.total() for row in rows.values()))
    matrix = np.array(
        [[row[target] * scale // row.total() for target in rows] for row in rows.values()], object
    )

    def satisfies_rule(subset):
        if any(
            sum(n for target, n in rows[cluster].items() if target not in subset)
            >= eps0 * rows[cluster].total()
            for cluster in subset
        ):
            return False
        connected = {min(subset)}
        for _ in subset:
            connected |= {a for a in subset for b in connected if rows[a][b] or rows[b][a]}
        if connected != subset:
            return False
        numerators, denominator, basin = np.array([int(label in subset) for label in rows], object), 1, set()
        for _ in range(1000):
            numerators, denominator = matrix @ numerators, denominator * scale
            threshold = denominator * (1 - eps1).numerator // (1 - eps1).denominator
            basin |= {
                cluster
                for cluster, numerator in zip(rows, numerators, strict=True)
                if cluster is not None and numerator > threshold
            }
            if basin > subset:
                return True
        return False

    return satisfies_rule
