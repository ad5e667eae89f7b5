"""Shards: the disjoint subsets of a job's problems that `--shard I/N` selects."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from tts_async.errors import InputError
from tts_async.utils.text import format_count

MAX_SHARDS = 10_000


class Shard(NamedTuple):
    """Shard `number` of `total`, counted from 1."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, such as "2/8". Raises InputError."""
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not (match and 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS):
            raise InputError(
                f"--shard {text}: Write I/N, such as 2/8. I counts from 1 to N, and N is at most "
                f"{MAX_SHARDS:,}. In Slurm, start the array at 1."
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def describe_shards(shards: Sequence[Shard]) -> str:
    """Return a description of `shards`, such as `shard 2/8` or `7 shards of 8 (without 5)`."""
    if len(shards) == 1:
        return f"shard {shards[0]}"
    missing_numbers = sorted({*range(1, shards[0].total + 1)} - {shard.number for shard in shards})
    missing_text = ", ".join(map(str, missing_numbers[:10])) + (
        " and more" if len(missing_numbers) > 10 else ""
    )
    return f"{format_count(len(shards), 'shard')} of {shards[0].total} (without {missing_text})"


def combine_shards(shards: Sequence[Shard]) -> list[Shard]:
    """Return the distinct `shards` in order, or an empty list if together they are the whole job."""
    distinct_shards = sorted(set(shards))
    is_whole_job = not shards or len(distinct_shards) >= distinct_shards[0].total
    return [] if is_whole_job else distinct_shards
