"""One result of the diagnosis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlrl.report.reading import Run, StoredGroup
from vlrl.system.tables import printable


class Piece(NamedTuple):
    text: str
    is_code: bool


@dataclass(frozen=True)
class SuspectLabel:
    """A row on which the model keeps giving one answer that is not its label."""

    group: StoredGroup
    """The row's latest group in which the model gave that answer."""
    answer: str
    votes: int
    samples: int


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong, as the top of the report and the terminal show it."""

    run: Run
    domains: Sequence[str]
    """Empty if it concerns the whole run."""
    title: str
    facts: str
    advice: str
    """Config keys and paths stand between backticks."""
    keys: Sequence[str] = ()
    """These fill each `{}` of the advice, since a domain's name or a path may itself hold a backtick."""
    filters: Mapping[str, str]
    """The page's filters that show the evidence."""
    evidence: Sequence[StoredGroup]
    shown_count: int = 3
    """The page holds this many groups of the evidence, whatever else it leaves out."""
    suspects: Sequence[SuspectLabel] = ()
    clouds_all_domains: bool = False

    @property
    def domain(self) -> str | None:
        return self.domains[0] if len(self.domains) == 1 else None

    @property
    def subject(self) -> str:
        return ", ".join(self.domains) or "All domains"

    def advice_pieces(self) -> list[Piece]:
        keys = iter(self.keys)
        pieces = []
        for index, text in enumerate(self.advice.split("`")):
            pieces.append(Piece(next(keys) if text == "{}" else text, is_code=index % 2 == 1))
        return pieces

    def as_text(self) -> str:
        """For a terminal, which no text from the data or the model may drive."""
        advice = "".join(piece.text for piece in self.advice_pieces())
        lines = [f"- {self.subject}: {self.title}", f"  {self.facts}", f"  {advice}"]
        return "\n".join(map(printable, lines))
