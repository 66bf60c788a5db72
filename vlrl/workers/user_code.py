"""A user's `file.py:name`, `module:name` or stored function: checked without running it, or imported."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import re
import symtable
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from vlrl.errors import UserError, suggest
from vlrl.system.atomic import write_file

_STORED = re.compile(r"(?s).*/function-[0-9a-f]{16}\.pkl(?=:\w+$)")
# In the caller's process a stored function stays itself, with the variables of its notebook.
_originals: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def store_function(function: Callable[..., Any], folder: Path, key: str) -> str:
    """Store a function that has no file, such as a notebook's. Any process can load it by the name returned."""
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:  # Each object refuses in its own way.
        raise UserError(f"{key}: the function, or a variable that it uses, cannot be pickled: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"function-{hashlib.sha256(pickled).hexdigest()[:16]}.pkl"
    write_file(path, pickled)
    unwrapped = getattr(function, "func", function)  # A partial has no name of its own.
    name = getattr(unwrapped, "__name__", type(function).__name__).strip("<>")
    with suppress(TypeError):  # An object with __slots__ takes no weak reference.
        _originals[str(path)] = function
    return f"{path}:{name}"


def stable_name(named: str) -> str:
    """A function's name without its pickle's path, which changes whenever its notebook is run again."""
    return _STORED.sub("function", named) if ".pkl:" in named else named


def check_named(named: str, registered: bool = False) -> None:
    """Raise ValueError if it cannot exist. With `registered`, the name may be a key that the file registers."""
    where, _, name = named.rpartition(":")
    if not where or not (name.isidentifier() or (registered and name)):
        raise ValueError(f"{named!r} should be file.py:name or module:name")
    if where.endswith(".py"):
        _check_file(Path(where).expanduser(), name, registered)
    elif _STORED.match(named):
        if not Path(where).is_file():
            raise ValueError(f"the stored function {where} is gone; pass the function to vlrl.train again")
    elif not _module_exists(where):
        raise ValueError(f"there is no module {where}; install it, or name a file, as in my_rewards.py:{name}")


def _check_file(path: Path, name: str, registered: bool) -> None:
    try:
        source = importlib.util.decode_source(path.read_bytes())
        names = set(symtable.symtable(source, str(path), "exec").get_identifiers())
    except OSError as error:
        raise ValueError(f"cannot read {path.absolute()}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is not valid Python: {error}") from error
    may_make_names = any(way in source for way in ("import *", "__getattr__", "globals()"))
    may_register_it = registered and (f'"{name}"' in source or f"'{name}'" in source)
    if name in names or may_make_names or may_register_it:
        return
    fix = f"; {suggest(name, names)}" if names else ""
    raise ValueError(f"{path} does not define {name}{fix}")


def _module_exists(dotted: str) -> bool:
    """Look for a module without importing its parent packages, as importlib's own search would."""
    top, *rest = dotted.split(".")
    if not top.isidentifier() or top == "__main__":
        return False
    find = importlib.machinery.PathFinder.find_spec
    spec = importlib.util.find_spec(top) or find(top, [os.getcwd()])
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = find(part, folders)
    return spec is not None


def load_named(named: str) -> Any:
    where, _, name = named.rpartition(":")
    if _STORED.match(named):
        return _originals.get(where) or pickle.loads(Path(where).read_bytes())
    return getattr(import_module_of(named), name)


def import_module_of(named: str) -> ModuleType:
    where = named.rpartition(":")[0]
    if where.endswith(".py"):
        path = Path(where).expanduser().resolve()
        return _import_file(path, path.stat().st_mtime_ns)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(where)


@functools.cache
def _import_file(path: Path, _modified_ns: int) -> ModuleType:
    """Import a file once per version, since with `workers: 0` one process may see it edited between runs."""
    name = f"vlrl_user_{len(sys.modules)}_{path.stem}"  # A file named math.py must not replace that module.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))  # It can then import the files beside it.
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
