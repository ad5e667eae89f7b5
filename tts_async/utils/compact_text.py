"""A memory-efficient representation of long strings.

One character outside Latin-1 makes an entire `str` use two or four bytes per character, and serializing it
as JSON caches a UTF-8 copy. With thousands of long replies in memory, that adds up to gigabytes.
"""

from collections.abc import Iterable

# In characters. For a shorter string, decoding on every access would outweigh the memory saved.
_MIN_COMPACT_LENGTH = 16_000


class CompactText:
    """A string stored as UTF-8 chunks, which other instances may share. `str()` decodes it."""

    __slots__ = ("chunks",)

    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = chunks

    def __str__(self) -> str:
        return b"".join(self.chunks).decode(errors="surrogatepass")


def compact_text(text: str, quoted_texts: Iterable[str | CompactText] = ()) -> str | CompactText:
    """Return `text` unchanged if it is short, or else as a `CompactText`.

    Where `text` contains a chunk of one of `quoted_texts`, the result shares that chunk's memory.
    """
    if len(text) < _MIN_COMPACT_LENGTH:
        return text
    chunks = [text.encode(errors="surrogatepass")]
    for quoted in quoted_texts:
        for shared_chunk in quoted.chunks if isinstance(quoted, CompactText) else ():
            chunks = [part for chunk in chunks for part in chunk.partition(shared_chunk) if part]
    return CompactText(chunks)


class CompactField:
    """A descriptor for a dataclass field that behaves as a `str` but stores long values as `CompactText`."""

    def __init__(self, default: str | None = None) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> str:
        if instance is None:  # `dataclass` reads the field's default from the class.
            if self._default is None:
                raise AttributeError(self._name)
            return self._default
        value = instance.__dict__[self._name]
        return str(value) if type(value) is CompactText else value

    def __set__(self, instance: object, text: str) -> None:
        instance.__dict__[self._name] = compact_text(text) if isinstance(text, str) else text


def get_raw_field(instance: object, name: str) -> str | CompactText:
    """Return the `CompactField` called `name` of `instance` without decoding it."""
    value: str | CompactText = vars(instance)[name]
    return value
