"""Keys and random draws that are identical in every process and every release.

Stored runs are indexed by these values, so changing them changes the run format.
"""

import re
from hashlib import blake2b

import orjson

_STRING_OR_EXPONENT_SIGN = re.compile(r'("(?:[^"\\]++|\\.)*+")|\+')
_DERIVED_KEY_RANGE = 1 << 40


def stable_hash(*parts: object) -> int:
    """Return a non-negative 63-bit hash of the JSON-serializable `parts`."""
    encoded = orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)
    return int.from_bytes(blake2b(encoded, digest_size=8).digest()) >> 1


def derive_key(base_key: int, *parts: object) -> int:
    """Return a key for `parts` that differs from `base_key` only in the low 40 bits.

    `is_derived_key` can therefore recognise it without knowing `parts`.
    """
    return base_key ^ (stable_hash(*parts) % _DERIVED_KEY_RANGE)


def is_derived_key(key: int, base_key: int) -> bool:
    return (key ^ base_key) < _DERIVED_KEY_RANGE


def remove_exponent_signs(json_text: str) -> str:
    """Return `json_text` with 1e+16 written as 1e16.

    Older orjson releases wrote floats that way, so stored keys may be hashes of that spelling.
    """
    return _STRING_OR_EXPONENT_SIGN.sub(r"\1", json_text)


def draw_stable_uniform(*parts: object) -> float:
    """Return a uniform draw from [0, 1) that depends only on `parts`."""
    # Keep 53 of the 63 bits, which is the precision of a float.
    return (stable_hash(*parts) >> 10) / 2**53


def compute_trajectory_key(*position: object) -> int:
    """Return the key of `position`: the benchmark, method, variant, model setting, problem and seed."""
    return stable_hash(*position)


def compute_answer_key(trajectory: int, step: int, slot: int) -> int:
    return stable_hash(trajectory, step, slot)


def compute_call_key(trajectory: int, step: int, slot: int, call: int) -> int:
    return stable_hash(trajectory, step, slot, call)
