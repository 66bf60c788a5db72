"""A row as its file holds it, with a note of which columns have been read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlrl.config.sections.data import Columns

# These are tried in order, where the config names no column. A dot reaches into a struct.
DEFAULT_COLUMNS = {
    "prompt": ("prompt", "messages", "problem", "question", "conversations", "conversation", "query"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "ground_truth": ("reward_model.ground_truth", "ground_truth", "answer", "solution"),
    "tag": ("data_source",),
    "options": ("options", "choices"),
    "system": ("system", "system_prompt"),
    "response": ("response", "completion"),
    "context": (),
    "history": ("history",),
    "tools": ("tools",),
}
SEED_COLUMN = "seed"  # An environment starts from it, so a row that has one needs no prompt.
ABSENT = object()


class CopiedColumns(dict[str, Any]):
    """A record in which a reader has made or renamed columns, so that these do not count as unread."""

    def __init__(self, values: Mapping[str, Any], read_names: tuple[str, ...]) -> None:
        super().__init__(values)
        self.read_names = read_names


class Cell(NamedTuple):
    name: str
    value: Any


NO_CELL = Cell("", None)


def named_columns(columns: Columns, role: str) -> tuple[str, ...]:
    """The columns that the config names for a role."""
    names = getattr(columns, role) or ()
    return (names,) if isinstance(names, str) else tuple(names)


def column_names(columns: Columns, role: str) -> tuple[str, ...]:
    """The columns that may fill a role: those that the config names, or else the usual ones."""
    names = named_columns(columns, role)
    if names or not columns.unused:
        return names or DEFAULT_COLUMNS[role]
    return tuple(name for name in DEFAULT_COLUMNS[role] if name not in columns.unused)


def lookup(record: Any, name: str) -> Any:
    """The value of a column, or of a field within one, or ABSENT."""
    if not isinstance(record, dict):
        return ABSENT
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")
    return lookup(record[outer], inner) if dot and outer in record else ABSENT


class Record:
    """Hands out a row's columns by role, and remembers which were taken."""

    def __init__(self, values: dict[str, Any], columns: Columns) -> None:
        self.values = values
        self.columns = columns
        self._read_names = set(values.read_names if isinstance(values, CopiedColumns) else ())

    def peek(self, role: str) -> Cell:
        """The first of the role's columns that has a value, without counting it as read."""
        for name in column_names(self.columns, role):
            value = lookup(self.values, name)
            if value is ABSENT:
                continue
            if value is not None:
                return Cell(name, value)
            self.mark_read(name)  # An empty column has nothing to lose.
        return NO_CELL

    def take(self, role: str) -> Cell:
        cell = self.peek(role)
        self.mark_read(cell.name)
        return cell

    def take_all(self, role: str) -> list[Cell]:
        """Every column that the config names for the role, or else the first usual one that has a value."""
        names = named_columns(self.columns, role)
        if not names:
            cell = self.take(role)
            return [cell] if cell.name else []
        self.mark_read(*names)
        cells = [Cell(name, lookup(self.values, name)) for name in names]
        return [Cell(cell.name, None) if cell.value is ABSENT else cell for cell in cells]

    def mark_read(self, *names: str) -> None:
        for name in names:
            self._read_names.add(name if name in self.values else name.partition(".")[0])

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self._read_names}

    def without(self, names: list[str]) -> dict[str, Any]:
        return _without(self.values, names)


def _without(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in names}
    for name in names:
        outer, _, inner = name.partition(".")
        if inner and isinstance(kept.get(outer), dict):
            kept[outer] = _without(kept[outer], [inner])
    return kept
