"""The check's result: what may run, what is skipped, and how to say so."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlrl.config.idle import idle_keys
from vlrl.config.schema import Config
from vlrl.data.dataset import Dataset
from vlrl.data.prompts import Loader
from vlrl.data.read.splits import Split
from vlrl.data.verdicts import CheckedFile, Verdict
from vlrl.errors import counted
from vlrl.system.tables import table_lines

PROBLEMS_IN_TABLE = 20
PROBLEMS_IN_REFUSAL = 5
TAGS_IN_TABLE = 6
COLUMNS_IN_TABLE = 20
ROWS_IN_WARNING = 20
SKIP_KEYS = {Verdict.OVERLONG: "on_overlong", Verdict.BAD: "on_bad_row"}

logger = logging.getLogger("vlrl")


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing wrong with a row, a file or the whole config."""

    message: str
    file: str | None = None
    row: int | None = None
    verdict: Verdict | None = None
    """The row's verdict. A problem that has none cannot be skipped."""


class DataCheck:
    """The result of the data check. Its datasets go on using its worker processes, so close it when the run ends."""

    def __init__(
        self, config: Config, files: dict[Split, list[CheckedFile]], loader: Loader, warnings: Sequence[str] = ()
    ) -> None:
        self._config = config
        self._files = files
        self._loader = loader
        self._datasets = {split: Dataset(checked, loader) for split, checked in files.items()}
        self._skipped = {verdict for verdict, key in SKIP_KEYS.items() if getattr(config.data, key) == "skip"}
        self._problems = list(dict.fromkeys([*self._row_problems(), *self._run_problems()]))
        self._warnings = [*warnings, *idle_keys(config), *self._idle_for_model()] + [
            f"data.{split}: {line}"
            for split, file in self._listings()
            for line in (*self._skips(file), *self._doubts(split, file))
        ]
        for warning in self._warnings:
            logger.warning("%s", warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._loader.pool.close()

    def dataset(self, split: Split) -> Dataset:
        return self._datasets[split]

    def add_warning(self, message: str) -> None:
        logger.warning("%s", message)
        self._warnings.append(message)

    def add_problem(self, message: str) -> None:
        """Add something else that would stop the run, so that the table and the refusal show it with the rest."""
        self._problems.append(Problem(message))

    @property
    def refusal(self) -> str | None:
        fatal = [problem for problem in self._problems if problem.verdict not in self._skipped]
        if not fatal:
            return None
        lines = [f"The data check found {counted(len(fatal), 'problem')}:", *_lines(fatal, PROBLEMS_IN_REFUSAL)]
        verdicts = {problem.verdict for problem in fatal}
        keys = [f"data.{key}=skip" for verdict, key in SKIP_KEYS.items() if verdict in verdicts]
        if keys:
            lines.append(f"Fix these rows, or leave them out with {' '.join(keys)}.")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        files = [
            {
                "path": file.name,
                "split": split,
                "rows": len(file.rows),
                "usable": len(file.rows) - len(file.problems),
                "max_prompt_tokens": int(file.having(Verdict.USABLE)["tokens"].max(initial=0)),
                "tags": file.rows_by_tag(),
                **_clip_records(file),
            }
            for split, file in self._listings()
        ]
        problems = [
            {"file": problem.file, "row": problem.row, "message": problem.message} for problem in self._problems
        ]
        unused = self._unused_columns()
        return {"files": files, "unused_columns": unused, "problems": problems, "warnings": list(self._warnings)}

    def _unused_columns(self) -> dict[str, list[str]]:
        by_file: dict[str, list[str]] = {}
        for _, file in self._listings():
            by_file[file.name] = list(dict.fromkeys([*by_file.get(file.name, []), *file.unused_columns]))
        return by_file

    def table(self) -> str:
        cells: list[tuple[str, ...]] = [
            ("split", "file", "rows", "usable", "overlong", "bad", "with images", "tokens min/median/max", "tags")
        ]
        cells += [_table_row(split, file) for split, file in self._listings()]
        lines = table_lines(cells, "<<>>>>>><")
        notes = list(self._notes())
        if notes:
            lines += ["", *notes]
        skipped = [problem for problem in self._problems if problem.verdict in self._skipped]
        refused = [problem for problem in self._problems if problem.verdict not in self._skipped]
        if skipped:
            lines += ["", f"Skipped: {counted(len(skipped), 'row')}", *_lines(skipped, PROBLEMS_IN_TABLE)]
        if refused:
            lines += ["", f"Refused: {counted(len(refused), 'problem')}", *_lines(refused, PROBLEMS_IN_TABLE)]
        if not self._problems:
            warned = f", and {counted(len(self._warnings), 'warning')}" if self._warnings else ""
            lines += ["", f"No problems{warned}."]
        return "\n".join(lines)

    def _notes(self) -> Iterator[str]:
        for name, columns in self._unused_columns().items():
            if columns:
                yield f"{name}: only your own rewards can read {_abridged(columns, COLUMNS_IN_TABLE)}"
        for split, file in self._listings():
            clips = file.clips.of_rows(file.having(Verdict.USABLE)["row"])
            media = "clips and images" if len(clips) else "images"
            shrunk = int(np.count_nonzero(file.rows["token_cap"]))
            if shrunk:
                rows = counted(shrunk, f"{split} row")
                yield f"{file.name}: the {media} of {rows} are shrunk to fit data.max_prompt_tokens"
            if len(clips):
                frames = _spread(clips["frame_count"])
                tokens = f", and {_spread(clips['tokens'])} tokens" if clips["tokens"].any() else ""
                count = counted(len(clips), f"{split} clip")
                yield f"{file.name}: {count} of {frames} frames{tokens} (min/median/max); --json lists each"

    def _listings(self) -> Iterator[tuple[Split, CheckedFile]]:
        return ((split, file) for split, files in self._files.items() for file in files)

    def _skips(self, file: CheckedFile) -> Iterator[str]:
        for verdict in sorted(self._skipped):
            rows = file.having(verdict)
            if len(rows):
                # The longest prompt's message gives the limit that would keep them all.
                row = int(rows["row"][rows["tokens"].argmax() if verdict == Verdict.OVERLONG else 0])
                yield (
                    f"skipped {counted(len(rows), f'{verdict.name.lower()} row')} of {len(file.rows):,} in "
                    f"{file.name}, leaving {len(file.rows) - len(file.problems):,}. Row {row}: {file.problems[row]}"
                )

    def _doubts(self, split: Split, file: CheckedFile) -> Iterator[str]:
        """Warnings about things that are allowed but are usually mistakes."""
        for doubt, rows in file.doubts.items():
            named = ", ".join(map(str, rows[:ROWS_IN_WARNING]))
            if len(rows) > ROWS_IN_WARNING:
                named += f" and {len(rows) - ROWS_IN_WARNING:,} more"
            yield f"{file.name}, {'rows' if len(rows) > 1 else 'row'} {named}: {doubt}"
        if not file.store.row_count:
            yield f"{file.name} holds no rows; if it should, copy or download it again"
        usable = file.having(Verdict.USABLE)
        repeated = usable["question"][np.isin(usable["question"], self._trained_questions)]
        if split == "eval" and len(repeated):
            trained = next(other.name for other in self._files["train"] if repeated[0] in other.rows["question"])
            count = counted(len(repeated), "prompt")
            yield f"{file.name} has {count} that data.train has too, in {trained}; these rows are not held out"
        text_rows = usable["row"][usable["images"] == 0]
        if 0 < len(text_rows) < len(usable):
            media = "clips or images" if len(file.clips.clips) else "images"
            yield f"{file.name} has {media}, but not in {counted(len(text_rows), 'row')}, such as row {text_rows[0]}"

    @cached_property
    def _trained_questions(self) -> NDArray[np.uint64]:
        asked = [file.having(Verdict.USABLE)["question"] for file in self._files.get("train", [])]
        return np.unique(np.concatenate([np.zeros(0, np.uint64), *asked]))

    def _idle_for_model(self) -> Iterator[str]:
        model = self._loader.prompt_format
        config = self._config
        sections: dict[str, Any] = {"data": config.data} | {f"domains.{k}": v for k, v in config.domains.items()}
        for name, section in sections.items():
            for key in ("min_pixels", "max_pixels"):
                if getattr(section, key) and not model.pixels:
                    yield f"{name}.{key}: no effect, since the model reads only text"
            if section.video and section.video.model_dump(exclude_none=True) and not model.clip_rule:
                yield f"{name}.video: no effect, since the model takes no video"
            for key in section.chat_template_args or ():
                if not model.uses_template_argument(key):
                    yield f"{name}.chat_template_args.{key}: no effect, since the model's chat template does not use it"

    def _row_problems(self) -> Iterator[Problem]:
        for _, file in self._listings():
            for objection, first_row in file.objections.items():
                yield Problem(objection, file.name, first_row)
            for entry in file.rows[file.rows["verdict"] != Verdict.USABLE]:
                row = int(entry["row"])
                yield Problem(file.problems[row], file.name, row, Verdict(entry["verdict"]))

    def _run_problems(self) -> Iterator[Problem]:
        for tag, names in self._loader.rules.routing.takers.items():
            if len(names) > 1:
                yield Problem(f"the tag {tag!r} is listed by the domains {' and '.join(names)}; keep it in one")
        for split, files in self._files.items():
            if not files:
                if split == "train" or len(self._files) == 1:
                    yield Problem(f"data.{split} is empty; list at least one file")
            elif split == "train":
                yield from self._empty_domains()
            elif not len(self._datasets[split]):
                yield Problem(f"data.{split} has no usable row{self._why_empty(split)}")
        yield from self._beyond_context()

    def _empty_domains(self) -> Iterator[Problem]:
        trained = {name: domain for name, domain in self._config.domains.items() if domain.probability != 0}
        if not trained:
            yield Problem("every domain has probability 0, so nothing would be trained; raise one")
        for name, domain in trained.items():
            if name not in self._datasets["train"].rows_by_domain:
                tags = f" with the tags {', '.join(domain.tags)}" if domain.tags else ""
                fix = "; fix its tags, or set its probability to 0" if len(trained) > 1 else ""
                why = self._why_empty("train", name)
                yield Problem(f"domains.{name} is empty: data.train has no usable row{tags}{fix}{why}")

    def _why_empty(self, split: Split, domain: str | None = None) -> str:
        """Why no usable row is left. Skipped rows are mentioned in a refusal only in this case."""
        for file in self._files[split]:
            for entry in file.rows[np.isin(file.rows["verdict"], list(self._skipped))]:
                if domain is None or file.names[entry["domain"]] in (domain, ""):
                    row = int(entry["row"])
                    return f". Rows were skipped, such as {file.name}, row {row}: {file.problems[row]}"
        return ""

    def _beyond_context(self) -> Iterator[Problem]:
        config = self._config
        context = self._loader.prompt_format.context_tokens
        for (split, file), (name, domain) in itertools.product(self._listings(), config.domains.items()):
            section = "eval" if split == "eval" and config.eval.max_completion_tokens else "rollout"
            if domain.max_completion_tokens:
                section = f"domains.{name}"
            key = f"{section}.max_completion_tokens"
            completion = config.completion_tokens(name, evaluating=split == "eval")
            rows = file.having(Verdict.USABLE)
            rows = rows[rows["domain"] == (file.names.index(name) if name in file.names else -1)]
            tokens = int(rows["tokens"].max(initial=0))
            if len(rows) and tokens + completion > context:
                message = (
                    f"the prompt's {tokens} tokens plus {key} ({completion}) exceed the model's context of {context} "
                    f"tokens; lower {key}, or data.max_prompt_tokens"
                )
                yield Problem(message, file.name, int(rows["row"][rows["tokens"].argmax()]))


def _clip_records(file: CheckedFile) -> dict[str, Any]:
    """The `clips` of a file's entry in the JSON form. A file without any has no such key."""
    records = []
    for clip in file.clips.of_rows(file.rows["row"]):
        records.append(
            {
                "row": int(clip["row"]),
                "seconds": round(float(clip["source_frame_count"] / clip["source_fps"]), 3),
                "frames": int(clip["frame_count"]),
                "size": clip["size"].tolist(),
                "tokens": int(clip["tokens"]),
            }
        )
    return {"clips": records} if records else {}


def _spread(values: NDArray[Any]) -> str:
    return f"{values.min()}/{int(np.median(values))}/{values.max()}"


def _table_row(split: Split, file: CheckedFile) -> tuple[str, ...]:
    tokens = file.having(Verdict.USABLE)["tokens"]
    lengths = _spread(tokens) if tokens.any() else "-"
    tags = [f"{tag or '(none)'} {count:,}" for tag, count in file.rows_by_tag().items()]
    counts = [
        len(file.rows),
        *(len(file.having(verdict)) for verdict in Verdict),
        np.count_nonzero(file.rows["images"]),
    ]
    return (split, file.name, *(f"{count:,}" for count in counts), lengths, _abridged(tags, TAGS_IN_TABLE))


def _abridged(names: list[str], limit: int) -> str:
    return ", ".join(names if len(names) <= limit else [*names[:limit], "..."])


def _lines(problems: list[Problem], limit: int) -> list[str]:
    """One line for all of a file's rows that share a message. Problems of the whole run are never cut."""
    groups: dict[tuple[str, str], list[int | None]] = {}
    for problem in problems:
        if problem.file:
            groups.setdefault((problem.file, problem.message), []).append(problem.row)
    lines = []
    for (file, message), rows in itertools.islice(groups.items(), limit):
        more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
        lines.append(f"  {file}, row {rows[0]}{more}: {message}")
    hidden = sum(map(len, list(groups.values())[limit:]))
    if hidden:
        lines.append(f"  ... and {hidden:,} more; `vlrl check --json` lists them all")
    return lines + [f"  {problem.message}" for problem in problems if not problem.file]
