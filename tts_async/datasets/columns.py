"""Match the columns of a file to the fields that a reader needs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from tts_async.errors import InputError


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def format_quoted_list(items: Iterable[object], max_count: int = 20) -> str:
    """Return the first `max_count` of `items`, quoted and truncated, for an error message."""
    quoted = [repr(str(item)[:60]) for item in items]
    omitted = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + omitted


@dataclass(frozen=True)
class ColumnSpec:
    """The fields that a reader looks for, and the column names that it accepts for each.

    A dotted name, such as `reward_model.ground_truth`, can refer to a key inside a column.
    """

    aliases: Mapping[str, Sequence[str]]  # The alternative column names of each field.
    required: Sequence[str]
    # The user's mapping from field to column name. An empty name means that the file lacks the field.
    overrides: Mapping[str, str] = field(default_factory=dict)
    # The syntax of an override, for error messages.
    override_syntax: str = 'columns = {{ {field} = "NAME" }}'
    # Less specific names, in order of preference. They apply only if no alias of the field is present.
    fallbacks: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := [name for name in self.overrides if name not in self.aliases]:
            raise InputError(
                f"There is no field {unknown[0]!r} to map. Choose from {', '.join(self.aliases)}."
            )

    @classmethod
    def from_fixed_names(cls, *required: str, optional: Sequence[str] = ()) -> Self:
        """Return the spec of a published file, whose columns have no aliases and cannot be overridden."""
        return cls(dict.fromkeys((*required, *optional), ()), required, override_syntax="the published name")

    @property
    def nested_names(self) -> list[str]:
        """The overrides and fallbacks that refer to a key inside a column."""
        names = [*self.overrides.values(), *(name for names in self.fallbacks.values() for name in names)]
        return [name for name in names if "." in name]

    def count_fields(self, header: Sequence[str]) -> int:
        """Return how many fields have a column in `header`."""
        return sum(bool(self._find_candidates(field_name, header)) for field_name in self.aliases)

    def has_required_fields(self, header: Sequence[str]) -> bool:
        return all(self._find_candidates(field_name, header) for field_name in self.required)

    def locate_fields(self, header: Sequence[str], location: str) -> dict[str, int]:
        """Return the index in `header` of each field that is present.

        Raise InputError, naming `location`, if a required field is missing or a field is ambiguous.
        """
        field_indexes = {}
        for field_name in self.aliases:
            candidates = self._find_candidates(field_name, header)
            override = self.override_syntax.format(field=field_name)
            if len(candidates) > 1:
                raise InputError(
                    f"{location}: {format_quoted_list(header[index] for index in candidates)} could each be "
                    f"the {field_name}. Rename one, or select one with {override}."
                )
            if candidates:
                field_indexes[field_name] = candidates[0]
            elif field_name in self.required:
                raise InputError(
                    f"{location}: there is no {self.overrides.get(field_name) or field_name!r} among the "
                    f"columns ({format_quoted_list(header)}). Add it, or name its column with {override}."
                )
        return field_indexes

    def _find_candidates(self, field_name: str, header: Sequence[str]) -> list[int]:
        """Return the indexes of the best matches for `field_name` in `header`.

        The order of preference is the exact name, the normalized name, the aliases, then each fallback.
        """
        column_name = self.overrides.get(field_name, field_name)
        if not column_name:
            return []
        if column_name in header:
            return [index for index, name in enumerate(header) if name == column_name]
        tiers: list[Sequence[str]] = [[column_name]]
        # Columns that the user mapped to other fields are not candidates.
        reserved_names: set[str] = set()
        if field_name not in self.overrides:
            tiers += [self.aliases[field_name], *([name] for name in self.fallbacks.get(field_name, ()))]
            reserved_names.update(map(normalize_name, self.overrides.values()))
        for tier in tiers:
            accepted = set(map(normalize_name, tier)) - reserved_names
            if matches := [index for index, name in enumerate(header) if normalize_name(name) in accepted]:
                return matches
        return []
