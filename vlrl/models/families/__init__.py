"""The families that have code of their own, one to a file, and `general.py` for every other model."""

import importlib
import inspect
import pkgutil
from pathlib import Path

from vlrl.models.families.general import general_family
from vlrl.models.family import Family, ProcessorOptions
from vlrl.models.files import read_json


def load_family(folder: Path, options: ProcessorOptions | None = None) -> Family:
    config = read_json(folder / "config.json")
    family_class = _classes_by_type().get(config.get("model_type", "")) or general_family(folder, config)
    return family_class(folder, options or ProcessorOptions())


def _classes_by_type() -> dict[str, type[Family]]:
    """Every file of this package is searched, so a new family needs no entry anywhere else."""
    classes: dict[str, type[Family]] = {}
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for _, member in inspect.getmembers(module, inspect.isclass):
            if issubclass(member, Family):
                own_types = vars(member).get("model_types", ())
                classes |= dict.fromkeys(own_types, member)
    return classes
