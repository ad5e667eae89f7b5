"""The messages of a request, which are rendered only when they are needed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tts_async.messages import Message
from tts_async.store.message_packing import Quote


class Chat(NamedTuple):
    """The non-system messages of a request, and the stored texts that those messages may quote."""

    render_messages: Callable[[], Sequence[Message]]
    quotes: Sequence[Quote] = ()

    def add_messages(self, messages: Sequence[Message], quotes: Sequence[Quote] = ()) -> Chat:
        """Return a chat that ends with `messages`, which may also quote `quotes`."""
        return Chat(
            lambda: [*self.render_messages(), *messages], list(dict.fromkeys([*self.quotes, *quotes]))
        )
