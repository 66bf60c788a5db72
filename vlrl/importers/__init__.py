"""Other frameworks' configs as vlrl configs. Each framework's file holds its tables and its arithmetic."""

from collections.abc import Sequence

from vlrl.errors import UserError, suggest
from vlrl.importers import chatlearn, easyr1, roll, swift, verl
from vlrl.importers.rendering import render

_IMPORTERS = {"roll": roll, "swift": swift, "verl": verl, "easyr1": easyr1, "chatlearn": chatlearn}


def import_recipe(framework: str, words: Sequence[str]) -> str:
    """The YAML for ROLL's file, or for the arguments of another framework's launcher."""
    if framework not in _IMPORTERS:
        raise UserError(f"cannot import from {framework}; {suggest(framework, _IMPORTERS)}")
    if not words:
        wanted = "a YAML file" if framework == "roll" else "the launcher's arguments: put it in the launcher's place"
        raise UserError(f"vlrl import {framework} needs {wanted}")
    return render(_IMPORTERS[framework].translate(words))
