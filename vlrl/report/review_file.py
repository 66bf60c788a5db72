"""suspect-labels.csv: the rows whose labels are probably wrong, for review in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from vlrl.evaluation.tables import spreadsheet_text
from vlrl.report.diagnosis.finding import Finding, SuspectLabel
from vlrl.report.diagnosis.labels import REVIEW_FILE
from vlrl.system.atomic import write_file

_HEADER = ("file", "row", "source", "domain", "label", "model_answer", "votes", "samples", "picture", "prompt")
_ENCODING = "utf-8-sig"  # Without the byte-order mark, Excel misreads any text that is not ASCII.
_PLAIN_COUNT = re.compile(r"0|[1-9][0-9]{0,9}")  # A spreadsheet shows these exactly as they are written.


def write_review_file(run_dir: Path, findings: Sequence[Finding]) -> None:
    """The file exists only while there are suspects. One that the user has given other columns is theirs, and stays."""
    path = run_dir / REVIEW_FILE
    if path.exists() and not path.read_bytes().startswith(_csv([])):
        return
    suspects = [suspect for finding in findings for suspect in finding.suspects]
    if suspects:
        write_file(path, _csv(suspects))
    else:
        path.unlink(missing_ok=True)


def _csv(suspects: Sequence[SuspectLabel]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADER)
    for suspect in suspects:
        writer.writerow(map(_as_text, _cells(suspect)))
    return text.getvalue().encode(_ENCODING)


def _cells(suspect: SuspectLabel) -> list[object]:
    outline = suspect.group.outline
    records = suspect.group.records()
    record = records[0] if records else {"images": [], "prompt": ""}  # A resumed run may have moved the file.
    picture = f"images/{record['images'][0]}" if record["images"] else ""
    return [
        outline.file,
        outline.row,
        suspect.group.file.source,
        outline.domain,
        outline.truth,
        suspect.answer,
        suspect.votes,
        suspect.samples,
        picture,
        record["prompt"],
    ]


def _as_text(cell: object) -> str:
    text = str(cell)
    return text if _PLAIN_COUNT.fullmatch(text) else spreadsheet_text(text)
