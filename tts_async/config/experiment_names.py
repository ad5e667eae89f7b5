"""The names by which users select experiments, such as `self_refine/oss`."""

import re
from collections.abc import Iterable, Sequence

FORK_PREFIX = "fork="  # Starts the word of a variant that holds the fork point.


def format_label(label: Iterable[str]) -> str:
    """Return the full name of the experiment with `label`."""
    return "/".join(filter(None, label))


def split_name(name: str) -> set[str]:
    return set(re.split(r"[/\s]+", name)) - {""}


def match_labels[Label: Sequence[str]](labels: Iterable[Label], name: str) -> list[Label]:
    """Return the `labels` whose full name equals `name`, or else contains all parts of `name`.

    An arm of a fork matches only if `name` has a part of its variant, such as its `name` setting. So adding
    a fork does not change what an existing name selects.
    """
    parts = split_name(name)

    def is_match(label: Label) -> bool:
        _, _, variant, *_ = label
        variant_parts = split_name(variant)
        is_fork = any(part.startswith(FORK_PREFIX) for part in variant_parts)
        if not parts or (is_fork and parts.isdisjoint(variant_parts)):
            return False
        return parts <= split_name(format_label(label))

    matches = list(filter(is_match, labels))
    return [label for label in matches if format_label(label) == name] or matches
