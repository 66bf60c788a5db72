"""The rows that an evaluation has finished so far, on disk, so that it holds none in memory and can resume."""

import json
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from vlrl.system.atomic import naming

Pass = Literal["rows", "blind"]  # These are the evaluation itself, and the one with shuffled images.
_PASSES: tuple[Pass, ...] = ("rows", "blind")


class Journal:
    """A hidden folder beside the results, with one file for each pass and one line for each row."""

    def __init__(self, results: Path, identity: str | None = None) -> None:
        """A later journal with the same `identity` goes on from this one. With none, it cannot be resumed."""
        self._results = results
        self._is_resumable = identity is not None
        self._folder = results.with_name(f".{results.name}.{identity or 'once'}.unfinished")

    def __enter__(self) -> Self:
        if not self._is_resumable:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.glob("*.jsonl"):
            _drop_torn_line(path)
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure is None:  # Journals of other settings have now been overtaken too.
            for folder in self._results.parent.glob(f".{self._results.name}.*.unfinished"):
                shutil.rmtree(folder)
        elif not self._is_resumable:
            shutil.rmtree(self._folder, ignore_errors=True)

    def finished_rows(self) -> dict[Pass, int]:
        """How many rows of each pass an earlier attempt has finished."""
        if not self._is_resumable:
            return dict.fromkeys(_PASSES, 0)
        return {name: sum(1 for _ in self._lines(name)) for name in _PASSES}

    def extend(self, name: Pass, rows: Iterable[Any]) -> None:
        path = self._path(name)
        last_time = time.perf_counter()
        with path.open("a") as file:
            for row in rows:
                now = time.perf_counter()
                with naming(path):
                    file.write(json.dumps({"seconds": now - last_time, "row": row}, allow_nan=False) + "\n")
                    file.flush()
                last_time = now

    def read(self, name: Pass) -> Iterator[Any]:
        return (line["row"] for line in self._lines(name))

    def seconds(self) -> float:
        """The time that its rows took, over every attempt."""
        return sum(line["seconds"] for name in _PASSES for line in self._lines(name))

    def _path(self, name: Pass) -> Path:
        return self._folder / f"{name}.jsonl"

    def _lines(self, name: Pass) -> Iterator[dict[str, Any]]:
        if self._path(name).exists():
            with self._path(name).open() as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))


def _drop_torn_line(path: Path) -> None:
    """A kill or a full disk may have cut the last line short."""
    with path.open("r+b") as file:
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
