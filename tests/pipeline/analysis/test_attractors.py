import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipeline.analysis.brute_force import search_brute_force
from tests.pipeline.analysis.synthetic_groups import CASES, make_chain_group
from tts_async.pipeline.analysis.search.attractors import find_attractors
from tts_async.pipeline.analysis.search.candidates import SearchLimitError
from tts_async.pipeline.analysis.search.pooled import compute_answer_threshold


def find_cluster_sets(*group, **options):
    return {attractor.clusters for attractor in find_attractors(*group, **options)}


def find_cluster_strings(*group, **options):
    return {"".join(sorted(clusters)) for clusters in find_cluster_sets(*group, **options)}


def make_sticky_chains(rng, clusters, lengths, empty_rate=0.02):
    successors = [rng.choices(range(clusters), k=rng.randint(1, 3)) for _ in range(clusters)]
    noise = rng.choice([0.02, 0.05, 0.2])

    def generate_walk(length):
        cluster = rng.randrange(clusters)
        for _ in range(length):
            yield "." if rng.random() < empty_rate else cluster
            cluster = (
                rng.randrange(clusters)
                if rng.random() < noise
                else rng.choice([cluster, *successors[cluster]])
            )

    return make_chain_group(*map(generate_walk, lengths))


def test_solved_cases_match():
    for case in CASES:
        actual = find_cluster_sets(case["clusters"], case["parents"], rule=case["rule"], eps0=case["eps0"])
        assert actual == set(map(frozenset, case["attractors"])), case["id"]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 2**32),
    st.integers(2, 9),
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([0.05, 0.1, 0.25, 0.5]),
    st.sampled_from([0.1, 0.25, 0.5]),
)
def test_per_cluster_search_equals_brute_force(seed, clusters, lengths, eps0, eps1):
    group = make_sticky_chains(random.Random(seed), clusters, lengths)
    assert find_cluster_sets(*group, eps0=eps0, eps1=eps1) == search_brute_force(
        *group, "per_cluster", eps0, eps1
    )


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 2**32),
    st.integers(1, 9),
    st.integers(2, 12),
    st.integers(1, 6),
    st.sampled_from([0.1, 0.2985, 1 / 3, 0.5]),
)
def test_pooled_search_equals_brute_force(seed, clusters, slots, steps, eps0):
    rng, labels, parents = random.Random(seed), [], []
    for step in range(steps):
        previous_state = range(len(labels) - slots, len(labels))
        for _ in range(slots):
            parents.append(rng.sample(previous_state, rng.randint(1, min(3, slots))) if step else [])
            copies_parent = step and rng.random() < 0.6
            labels.append(labels[parents[-1][0]] if copies_parent else rng.choice([None, *range(clusters)]))
    assert find_cluster_sets(labels, parents, rule="pooled", eps0=eps0) == search_brute_force(
        labels, parents, "pooled", eps0
    )


def test_pruning_bound_loses_no_attractor(monkeypatch):
    rng = random.Random(0)
    groups = [make_sticky_chains(rng, 12, [40] * 3, empty_rate=0) for _ in range(60)]
    monkeypatch.setattr("tts_async.pipeline.analysis.search.basin._CHECKS_BEFORE_BOUND", 10**9)
    expected = [find_cluster_sets(*group, eps0=0.4) for group in groups]
    assert sum(map(bool, expected)) > 15
    monkeypatch.setattr("tts_async.pipeline.analysis.search.basin._CHECKS_BEFORE_BOUND", 0)
    assert [find_cluster_sets(*group, eps0=0.4) for group in groups] == expected


def test_thirty_clusters_are_searched_exactly():
    # No attractor spans two cases, so brute force can solve them one at a time.
    cases = [case for case in CASES if case["rule"] == "per_cluster" and len(set(case["clusters"])) == 10]
    labels, parents, expected = [], [], set()
    for case in cases[:3]:
        case_labels = [100 * case["id"] + label for label in case["clusters"]]
        expected |= search_brute_force(case_labels, case["parents"], "per_cluster", other_clusters=20)
        parents += [[parent + len(labels) for parent in indices] for indices in case["parents"]]
        labels += case_labels
    assert len(set(labels)) == 30
    assert len(expected) >= 3
    assert find_cluster_sets(labels, parents) == expected


def test_pooled_search_covers_later_blocks():
    labels, parents = make_chain_group(*([n] for n in range(19)), [19] * 10, [20, 21] * 5)
    assert find_cluster_sets(labels, parents, rule="pooled") == {frozenset([19]), frozenset([20, 21])}


@pytest.mark.parametrize("rule", ["per_cluster", "pooled"])
class TestBoundaries:
    def test_minimum_is_ten_answers(self, rule):
        assert find_cluster_strings(*make_chain_group("x" + "a" * 10, "y"), rule=rule) == {"a"}
        assert find_cluster_strings(*make_chain_group("x" + "a" * 9, "y"), rule=rule) == set()

    def test_escape_rate_equal_to_eps0_fails(self, rule):
        assert find_cluster_strings(*make_chain_group("x" + "a" * 10 + "y"), rule=rule, eps1=0.5) == set()
        assert find_cluster_strings(*make_chain_group("x" + "a" * 11 + "y"), rule=rule, eps1=0.5) == {"a"}

    def test_sixty_percent_of_clusters_is_too_many(self, rule):
        assert find_cluster_strings(*make_chain_group("x" + "abc" * 4, "y"), rule=rule) == set()
        assert find_cluster_strings(*make_chain_group("x" + "abc" * 4, "y", "z"), rule=rule) == {"abc"}

    def test_transition_to_empty_reply_is_exit(self, rule):
        assert find_cluster_strings(*make_chain_group("x" + "aaaa." * 4, "y", "z"), rule=rule) == set()

    def test_empty_replies_are_not_a_cluster(self, rule):
        assert find_cluster_strings(*make_chain_group("x" + "abc" * 4, "y", "."), rule=rule) == set()

    def test_fewer_than_two_clusters_have_no_attractor(self, rule):
        for group in (make_chain_group("a" * 30), make_chain_group("." * 30), ([], [])):
            assert find_attractors(*group, rule=rule) == []


def test_sink_cluster_gets_self_loop():
    assert find_cluster_strings(*make_chain_group(*["xa"] * 10)) == {"a"}


def test_probability_equal_to_threshold_is_no_basin():
    assert find_cluster_strings(*make_chain_group(*["xaa"] * 9, "xy")) == set()
    assert find_cluster_strings(*make_chain_group(*["xaa"] * 10, "xy")) == {"a"}


def test_probability_converging_to_threshold_is_no_basin():
    assert find_cluster_strings(*make_chain_group(*["xxxaa"] * 9, "xxxy")) == set()


def test_step_count_is_chosen_per_cluster():
    # From a, the probability of being in a peaks after one step (10/11). From w, it is 0 until step two.
    group = make_chain_group("wx" + "a" * 11 + "y", "x" + "a" * 11 + "y")
    assert "a" in find_cluster_strings(*group)


def test_constant_chain_has_no_basin():
    assert find_cluster_strings(*make_chain_group("a" * 20, "b" * 20, "c" * 20)) == set()


def test_disconnected_tails_are_not_combined():
    assert find_cluster_strings(*make_chain_group("xaaaaa", "ybbbbb")) == set()


def test_attractor_has_answers_and_escape_rate():
    labels, parents = make_chain_group([("any", 1), *[2.5] * 20, "hashable"])
    (attractor,) = find_attractors(labels, [np.array(indices, int) for indices in parents])
    assert (attractor.clusters, attractor.answers, attractor.escape) == ({2.5}, tuple(range(1, 21)), 0.05)


@pytest.mark.parametrize(
    ("population", "parents", "expected"),
    [(12, 3, "0.2985"), (16, 4, "0.35"), (8, 2, "0.1658"), (12, 1, "0.1")],
)
def test_answer_threshold_matches_paper(population, parents, expected):
    assert compute_answer_threshold(population, parents, Fraction(1, 10)) == Fraction(expected)


def test_hub_with_many_rare_neighbours_exceeds_work_limit(monkeypatch):
    monkeypatch.setattr("tts_async.pipeline.analysis.search.per_cluster.MAX_STEPS", 20_000)
    with pytest.raises(SearchLimitError, match="limit"):
        find_attractors(*make_chain_group([label for rare in range(40) for label in (rare, *"hhhhh")]))


@pytest.mark.parametrize(("rule", "clusters"), [("pooled", 26), ("per_cluster", 501)])
def test_too_many_clusters_are_rejected(rule, clusters):
    with pytest.raises(SearchLimitError, match=f"{clusters - 1} clusters"):
        find_attractors(*make_chain_group(range(clusters)), rule=rule)


@pytest.mark.parametrize(
    ("clusters", "parents", "options", "message"),
    [
        ("ab", [[]], {}, "2 labels but parents has 1"),
        ("ab", [[], [2]], {}, r"parents\[1\] contains 2"),
        ("ab", [[], [-1]], {}, r"parents\[1\] contains -1"),
        ("ab", [[], [1]], {}, "another answer"),
        ("ab", [None, 0], {}, "list of answer indices"),
        ("ab", [[], [0.5]], {}, "list of answer indices"),
        ([[1], [2]], [[], [0]], {}, "hashable"),
        ([1.0, float("nan")], [[], [0]], {}, "NaN"),
        ("ab", [[], [0]], {"rule": "Pooled"}, "rule"),
        ("ab", [[], [0]], {"eps0": 10}, "eps0"),
        ("ab", [[], [0]], {"eps1": float("nan")}, "eps1"),
    ],
)
def test_invalid_argument_is_named(clusters, parents, options, message):
    with pytest.raises(ValueError, match=message):
        find_attractors(clusters, parents, **options)
