"""Keeping the environment's secrets out of error messages, which a run stores and shows in its report."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_MIN_SECRET_CHARS = 6
_MIN_OTHER_CHARS = 12  # A shorter value under an ordinary name, such as `true` or `en_US.UTF-8`, is no secret.
# A URL's password or query value, or what follows a word such as `Bearer`. An error may quote it without the rest.
_INNER_SECRET = re.compile(r"(?<=:)[^:/@\s]+(?=@)|(?<==)[^&;\s]+|(?<=^Bearer )\S+|(?<=^Basic )\S+")


def redacted(text: str) -> str:
    """The text with `${NAME}` in place of the value of each environment variable that may be a secret."""
    names = {}
    for name, value in os.environ.items():
        for spelling in _spellings(name, value.strip()):
            if spelling in text:
                names[spelling] = name
    if not names:
        return text
    longest_first = sorted(names, key=len, reverse=True)
    any_secret = "|".join(map(re.escape, longest_first))
    return re.sub(any_secret, lambda match: "${" + names[match[0]] + "}", text)


def _spellings(name: str, value: str) -> Iterator[str]:
    """The ways in which an HTTP client or a traceback may quote the value."""
    min_chars = _MIN_SECRET_CHARS if _SECRET_NAME.search(name) else _MIN_OTHER_CHARS
    if len(value) < min_chars or os.path.exists(value):  # Paths are what make a traceback useful.
        return
    inner = [part for part in _INNER_SECRET.findall(value) if len(part) >= _MIN_SECRET_CHARS]
    for secret in (value, *inner):
        encoded = os.fsencode(secret)
        yield from (secret, repr(secret)[1:-1], quote(encoded), quote(encoded, safe=""), quote_plus(encoded))
