"""What all importers are built on. Every source key ends up translated, listed as having no effect, or refused."""

import difflib
import glob
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from vlrl.errors import UserError
from vlrl.importers.reading import Given, Unresolved, scalar

Target = str | tuple[str, ...]
"""A dotted vlrl key, or its parts when one of them is the user's own name."""
Conversion = Mapping[Any, Any] | Callable[[Any], Any]
UNSET: Any = object()
_NOT_PASSED_ON = "load_format limit_mm_per_prompt* mm_processor_cache_gb disable_mm_preprocessor_cache swap_space"


class To(NamedTuple):
    """A source key that is one vlrl key. With no default, nothing is written unless the source sets it."""

    target: str
    default: Any = UNSET
    conversion: Conversion | None = None


@dataclass(frozen=True)
class Table:
    """What becomes of a framework's keys. A key that no table or step names is refused.

    The last three fields go from a reason to shell patterns of keys. A word such as `data.:` is a prefix for the words
    after it. A `*` may stand for a role or a logger's settings, but never for options that may change what is learned.
    """

    direct: Mapping[str, To] = field(default_factory=dict)  # Of two keys with one target, the later wins.
    constants: Mapping[str, Any] = field(default_factory=dict)  # The source does these without a key.
    passed_on: Mapping[str, str] = field(default_factory=dict)  # The vlrl mapping takes all keys after the prefix.
    repeats: Mapping[str, str] = field(default_factory=dict)  # Each key must have the value of this vlrl key.
    refused: Mapping[str, str] = field(default_factory=dict)  # `key=a|b` is accepted at these values only.
    differs: Mapping[str, str] = field(default_factory=dict)  # These get a note in place of that refusal.
    no_effect: Mapping[str, str] = field(default_factory=dict)  # These concern logging, paths, speed or memory.


class Entry(NamedTuple):
    """A value of the vlrl config, and the source keys that it comes from."""

    value: Any
    origin: str


def expand(words: str) -> Iterator[str]:
    """The patterns of a table's entry, each with its prefix."""
    prefix = ""
    for word in words.split():
        if word.endswith(":"):
            prefix = word[:-1]
        else:
            yield prefix + word


def under(prefix: str, *names: str) -> list[str]:
    return [prefix + name for name in names]


def parts(target: Target) -> tuple[str, ...]:
    return tuple(target.split(".")) if isinstance(target, str) else target


class Translation:
    """A vlrl config in the making, which tracks what became of every source key."""

    def __init__(self, framework: str, release: str, given: Given) -> None:
        self.framework = framework
        self.release = release
        self.given = given.values
        self.entries: dict[tuple[str, ...], Entry] = {}
        self.placeholders: dict[tuple[str, ...], str] = {}  # The key () marks the whole file.
        self.notes: list[str] = []
        self.no_effect: dict[str, list[str]] = {}
        self.lacks_files = bool(given.absent_files)
        self._variables = given.variables
        self._settled: set[str] = set()
        self._known: set[str] = set()
        self._refusals: list[str] = []
        self._tables: list[Table] = []
        if given.absent_files:
            files = ", ".join(given.absent_files)
            self.mark((), f"not found: {files}. Keys set only there are taken at {framework}'s defaults")

    def read(self, key: str, default: Any = None, conversion: Conversion | None = None) -> Any:
        """Null counts as unset. Reading does not settle a key: `write` or `ignore` must name it."""
        self._known.add(key)
        value = self.given.get(key)
        if isinstance(value, Unresolved):
            if not self.lacks_files:
                raise UserError(f"{key}: {value.reason}")
            self.mark((), f"{key} is {value.written}, which needs a file that was not found; its default is taken")
            value = None
        value = default if value is None else value
        if conversion is None or value is None:
            return value
        try:
            return conversion(value) if callable(conversion) else conversion[value]
        except (KeyError, TypeError, ValueError) as error:
            takes = str(error) if callable(conversion) else "vlrl takes " + " or ".join(map(str, conversion))
            unset = "" if key in self.given else f" ({self.framework}'s default)"
            raise UserError(f"{key}: cannot translate {value!r:.80}{unset}; {takes}") from error

    def require(self, key: str, conversion: Conversion | None = None) -> Any:
        value = self.read(key, None, conversion)
        if value is None:
            raise UserError(f"{key}: is required, and is not set")
        return value

    def write(self, target: Target, value: Any, *keys: str) -> None:
        """`keys` are the source keys that the value comes from."""
        used = [key for key in keys if key in self.given]
        self._settled.update(used)
        earlier = self.entries.get(parts(target))
        if earlier:
            used = [key for key in earlier.origin.split(", ") if key in self.given] + used
        origin = ", ".join(dict.fromkeys(used)) or f"{self.framework}'s default"
        self.entries[parts(target)] = Entry(value, origin)

    def drop(self, reason: str, prefix: str) -> None:
        """Take back the entries under a vlrl key. Their source keys are then listed as having no effect."""
        start = parts(prefix)
        dropped = [target for target in self.entries if target[: len(start)] == start]
        for target in dropped:
            entry = self.entries.pop(target)
            keys = [key for key in entry.origin.split(", ") if key in self.given]
            if keys:
                self.no_effect.setdefault(reason, []).extend(keys)

    def subtree(self, prefix: str) -> tuple[dict[str, Any], list[str]]:
        """The open keys after `prefix` as a nested mapping, and their names."""
        tree: dict[str, Any] = {}
        keys = self.open_keys(glob.escape(prefix) + "*")
        for key in keys:
            *outer, name = key.removeprefix(prefix).split(".")
            level = tree
            for part in outer:
                level = level.setdefault(part, {})
            level[name] = self.read(key)
        return tree, keys

    def value(self, target: Target, default: Any = UNSET) -> Any:
        if default is not UNSET and parts(target) not in self.entries:
            return default
        return self.entries[parts(target)].value

    def refuse(self, key: str, reason: str) -> None:
        self._refusals.append(f"{key}: cannot translate {self.given.get(key)!r:.80}; {reason}")
        self._settled.add(key)

    def expect(self, key: str, expected: Any) -> None:
        """Settle a key that repeats another setting, or refuse it if the two differ."""
        if self.read(key, expected) == expected:
            self.ignore("it repeats another key", key)
        else:
            self.refuse(
                key, f"other keys give {expected!r}, and which one wins depends on the release; make them agree"
            )

    def mark(self, target: Target, reason: str) -> None:
        """Flag a value that the user has to look at."""
        earlier = self.placeholders.get(parts(target))
        if not earlier or reason not in earlier:
            self.placeholders[parts(target)] = f"{earlier}; {reason}" if earlier else reason

    def ignore(self, reason: str, *patterns: str) -> None:
        keys = self.open_keys(*patterns)
        if keys:
            self.no_effect.setdefault(reason, []).extend(keys)
            self._settled.update(keys)

    def open_keys(self, *patterns: str) -> list[str]:
        unsettled = (key for key in self.given if key not in self._settled)
        return [key for key in unsettled if any(fnmatchcase(key, pattern) for pattern in patterns)]

    def apply(self, table: Table) -> None:
        self._tables.append(table)
        for target, value in table.constants.items():
            self.write(target, value)
        for key, (target, default, conversion) in table.direct.items():
            if default is not UNSET:
                self.write(target, self.read(key, default, conversion), key)
            elif self.read(key) is not None:
                self.write(target, self.read(key, None, conversion), key)

    def _pass_on(self, table: Table) -> None:
        for prefix, target in table.passed_on.items():
            self.ignore("vlrl sets it, or vLLM has it no more", *under(prefix, *_NOT_PASSED_ON.split()))
            tree, keys = self.subtree(prefix)
            for name, value in tree.items():
                origins = (key for key in keys if key.removeprefix(prefix).partition(".")[0] == name)
                self.write((*parts(target), name), value, *origins)

    def _departures(self, rules: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Each open key of these rules that is set to something other than what vlrl does, with its reason."""
        for reason, words in rules.items():
            for word in expand(words):
                pattern, _, written = word.partition("=")
                usual: list[Any] = [None, [], *map(scalar, written.split("|")), *written.split("|")]
                for key in self.open_keys(pattern):
                    if self.read(key) in usual:
                        self.ignore("it is the default, or vlrl works this way without a key", glob.escape(key))
                    else:
                        yield key, reason

    def finish(self) -> None:
        """Settle what is left, or refuse all of it at once."""
        for table in self._tables:
            for key, target in table.repeats.items():
                self.expect(key, self.value(target))
            for key, reason in self._departures(table.refused):
                self.refuse(key, reason)
            for key, reason in self._departures(table.differs):
                self.notes.append(f"{key}: {reason}")
                self._settled.add(key)
        for table in self._tables:
            self._pass_on(table)
        for table in self._tables:
            for reason, patterns in table.no_effect.items():
                self.ignore(reason, *expand(patterns))
        unset = [key for key, value in self.given.items() if value in (None, [])]
        self.ignore("not set", *map(glob.escape, unset))
        sections = {key.partition(".")[0] for key in self._known}
        for name in self._variables:
            if name not in sections:
                self.ignore("only used through interpolation", name, f"{name}.*")
        for key in self.open_keys("*"):
            close = difflib.get_close_matches(key, self._known - {key}, n=1, cutoff=0.9)
            fix = f"did you mean {close[0]}?" if close else "remove it to import the rest"
            self._refusals.append(f"{key}: vlrl has no translation for this {self.framework} key; {fix}")
        if self._refusals:
            raise UserError("\n".join(self._refusals))


def count(value: Any) -> int:
    if whole(value) < 1:
        raise ValueError("it should be 1 or more")
    return int(value)


def whole(value: Any) -> int:
    if number(value) % 1:
        raise ValueError("it should be a whole number")
    return int(value)


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("it should be a number")
    return value


def flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("it should be true or false")
    return bool(value)


def positive_or_off(value: Any) -> float | None:
    """The sources turn a limit off with 0 or -1."""
    return value if number(value) > 0 else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}
