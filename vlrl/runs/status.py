"""status.json: how a run or an evaluation ended. It is absent while one runs, and after a kill."""

import json
import traceback
from pathlib import Path

from vlrl.errors import RunError, UserError
from vlrl.system.atomic import write_file
from vlrl.system.secrets import redacted

STATUS_FILE = "status.json"


def write_status(folder: Path, failure: BaseException | None) -> None:
    status = {"state": "finished"}
    if failure:
        status = {"state": "stopped", "reason": redacted(_reason(failure))}
    write_file(folder / STATUS_FILE, json.dumps(status) + "\n")


def _reason(failure: BaseException) -> str:
    if isinstance(failure, KeyboardInterrupt):
        return "interrupted by a signal"
    if isinstance(failure, RunError | UserError):
        return "\n".join([str(failure), *getattr(failure, "__notes__", [])])
    return "".join(traceback.format_exception_only(failure)).strip()
