"""The usable rows of one split, fetched by index."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vlrl.data.prompts import Loader, Pending, RowRef
from vlrl.data.verdicts import CheckedFile, Verdict
from vlrl.errors import UserError, suggest
from vlrl.types import Prompt


class Dataset:
    """The usable rows of one split, from all its files."""

    def __init__(self, files: list[CheckedFile], loader: Loader) -> None:
        self.loader = loader
        self._files = files
        usable = [file.having(Verdict.USABLE) for file in files]
        self._row_numbers = [rows["row"].copy() for rows in usable]
        self._token_caps = [rows["token_cap"].copy() for rows in usable]
        # These are the index of each file's first usable row, and then the number of all usable rows.
        self._starts = np.cumsum([0, *map(len, usable)])
        self.skipped_rows = sum(len(file.problems) for file in files)
        row_digests = b"".join(rows["digest"].tobytes() for rows in usable)
        self.fingerprint = hashlib.sha256(row_digests).hexdigest()[:32]

        self.indices_by_domain: dict[str, NDArray[np.int64]] = {}
        for name in loader.rules.routing.domains:
            indices = []
            for file, rows, start in zip(files, usable, self._starts[:-1], strict=True):
                if name in file.names:
                    is_in_domain = rows["domain"] == file.names.index(name)
                    indices.append(start + np.flatnonzero(is_in_domain))
            if any(map(len, indices)):
                self.indices_by_domain[name] = np.concatenate(indices)
        self.rows_by_domain = {name: len(indices) for name, indices in self.indices_by_domain.items()}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def last_modified(self) -> float:
        """When any file behind these rows last changed. This reads every row."""
        times = []
        for file, rows in zip(self._files, self._row_numbers, strict=True):
            task = self.loader.pool.submit(file.store.last_modified, rows.tolist())
            times.append(task.result())
        return max(times)

    def start_loading(self, indices: Iterable[int]) -> Pending:
        """Start decoding these rows' images. `loader.finish` turns the result into Prompts."""
        return self.loader.start([self._ref(index) for index in indices])

    def _ref(self, index: int) -> RowRef:
        file_index = int(np.searchsorted(self._starts, index, side="right")) - 1
        place = index - self._starts[file_index]
        file = self._files[file_index]
        row = int(self._row_numbers[file_index][place])
        token_cap = int(self._token_caps[file_index][place])
        return _row_ref(file, row, token_cap)

    def batches(self, rows_per_batch: int, indices: Sequence[int] | None = None) -> Iterator[list[Prompt]]:
        """Yield these rows, or else every usable row, in order, with the next batch decoded ahead."""
        if indices is None:
            indices = range(len(self))
        ahead = self.start_loading(indices[:rows_per_batch])
        for end in range(rows_per_batch, len(indices) + rows_per_batch, rows_per_batch):
            current = ahead
            ahead = self.start_loading(indices[end : end + rows_per_batch])
            yield self.loader.finish(current)

    def image_keys(self) -> list[int]:
        """For each row, a digest of the bytes of its first image, or else its first clip. It is 0 if it has neither."""
        keys = []
        for file, rows in zip(self._files, self._row_numbers, strict=True):
            first_digests: dict[int, int] = {}
            for row, digest in file.pictures[["row", "digest"]].tolist():
                first_digests.setdefault(row, digest)
            keys += [first_digests.get(row, 0) for row in rows.tolist()]
        return keys

    def find(self, file: str, row: int, tag: str | None = None) -> Prompt:
        """Load a row by its file and number. Where a file is listed several times, `tag` picks the listing."""
        listings = self._listings_of(file)
        row_count = listings[0].store.row_count
        if not 0 <= row < row_count:
            raise UserError(f"{file} has no row {row}: it has {row_count} rows, counted from 0")
        problem = None
        other_tags = []
        for listing in listings:
            for entry in listing.rows[listing.rows["row"] == row]:
                row_tag = listing.names[entry["tag"]]
                if tag is not None and row_tag not in (tag, ""):
                    other_tags.append(row_tag)
                elif row in listing.problems:
                    problem = listing.problems[row]
                else:
                    ref = _row_ref(listing, row, int(entry["token_cap"]))
                    (prompt,) = self.loader.finish(self.loader.start([ref]))
                    return prompt
        if problem:
            raise UserError(f"{file}, row {row} was skipped: {problem}")
        if other_tags:
            raise UserError(f"{file}, row {row} has the tag {' or '.join(other_tags)}, not {tag}")
        raise UserError(f"{file}, row {row} is outside the subset that `limit`, `split`, `holdout` or `keep` takes")

    def _listings_of(self, file: str) -> list[CheckedFile]:
        listings = [listing for listing in self._files if listing.name == file]
        if not listings:
            real_path = os.path.realpath(os.path.expanduser(file))
            listings = [listing for listing in self._files if os.path.realpath(listing.name) == real_path]
        if not listings:
            names = {listing.name for listing in self._files}
            fix = suggest(file, names) if names else "there are none"
            raise UserError(f"{file} is not among the data files; {fix}")
        return listings


def _row_ref(file: CheckedFile, row: int, token_cap: int) -> RowRef:
    return RowRef(file.store, row, file.given_tag, token_cap, file.clips.shapes(row))
