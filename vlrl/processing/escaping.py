"""Keeps text from users, data and tools as text: none of it may turn into one of the model's special tokens.

While a chat template is rendered, each special token in such text is replaced by an escape. The rendered text is then
tokenised piece by piece, and each escape is spelled out in ordinary tokens.
"""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_ESCAPE = "\ud800{}\udfff"  # Lone surrogates occur in no valid text. Between them stands a special token's number.
_GIVEN_IDS = "given"
_ESCAPES = re.compile(_ESCAPE.format(rf"(\d*|{_GIVEN_IDS})"))
BREAK = _ESCAPE.format("")
"""The text on its two sides is tokenised apart."""
IDS_PLACE = _ESCAPE.format(_GIVEN_IDS)
"""Marks a place for ids that are ready-made, such as an image's."""
TOKENIZER_LOCK = threading.Lock()  # `split_special_tokens` changes the tokenizer, which several threads use.


class Escaper:
    """Escapes text for one tokenizer, and tokenises text that holds escapes."""

    def __init__(self, tokenizer: Any, placeholders: Collection[str]) -> None:
        """`placeholders` are the tokens that stand for images and clips."""
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special_tokens = sorted(special, key=lambda text: (-len(text), text))
        self.special_pattern = re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")
        # A tokenizer can be told to split only its special tokens, and GLM's placeholders are not among those.
        added = tokenizer.get_added_vocab()
        self._ordinary_placeholders = [name for name in placeholders if name in added and name not in special]

    def escaped(self, text: str) -> str:
        text = self.special_pattern.sub(self._escape_for, text)
        for token in self._ordinary_placeholders:
            text = text.replace(token, token[0] + BREAK + token[1:])
        return text

    def _escape_for(self, special: re.Match[str]) -> str:
        return _ESCAPE.format(self.special_tokens.index(special[0]))

    def escaped_value(self, value: Any) -> Any:
        """Escape every text within a message's field or a tool's schema."""
        if isinstance(value, str):
            value.encode()  # This raises a ValueError for lone surrogates, which the tokenizer cannot take.
            return self.escaped(value)
        if isinstance(value, Mapping):
            return {self.escaped_value(key): self.escaped_value(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped_value(item) for item in value]
        return value

    def token_ids(self, text: str, given_ids: Sequence[list[int]] = ()) -> list[int]:
        """`given_ids` holds the ids for each `IDS_PLACE` in the text. Each list ends in an added token."""
        unplaced = iter(given_ids)
        ids: list[int] = []
        follows_given_ids = False
        with TOKENIZER_LOCK:
            # Splitting gives plain text and the contents of escapes in turn.
            for index, piece in enumerate(_ESCAPES.split(text)):
                if follows_given_ids:
                    ids += self._ids_after(ids[-1], piece)
                    follows_given_ids = False
                elif index % 2 == 0:
                    ids += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
                elif piece == _GIVEN_IDS:
                    ids += next(unplaced)
                    follows_given_ids = True
                elif piece:
                    special = self.special_tokens[int(piece)]
                    ids += self._tokenizer.encode(special, add_special_tokens=False, split_special_tokens=True)
        return ids

    def _ids_after(self, added_id: int, text: str) -> list[int]:
        """Some tokenizers, such as LLaVA's, put a space before a text that stands alone, but not after a token."""
        added_token = self._tokenizer.convert_ids_to_tokens(added_id)
        return self._tokenizer.encode(added_token + text, add_special_tokens=False, verbose=False)[1:]
