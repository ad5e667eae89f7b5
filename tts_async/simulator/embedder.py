"""The mock embedder, which hashes the words of a text."""

import math
import re
import zlib

_WORD = re.compile(r"\w+")


def embed_text(text: str, dimensions: int) -> list[float]:
    """Return a unit vector of `dimensions` values in which each distinct word of `text` counts once."""
    vector = [0.0] * dimensions
    for word in set(_WORD.findall(text.lower())) or {text}:
        vector[zlib.crc32(word.encode()) % dimensions] += 1.0
    norm = math.hypot(*vector)
    return [value / norm for value in vector]
