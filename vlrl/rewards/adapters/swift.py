"""ms-swift's reward plugins: subclasses of `ORM`, registered in `orms`."""

import importlib.util
import inspect
import io
import logging
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from vlrl.errors import UserError, suggest
from vlrl.rewards.adapters.base import Adapter, LazyColumn, TrainerState, as_scores, columns_of, episode_of, file_of
from vlrl.types import Sample
from vlrl.workers.user_code import load_named

# Newer releases keep `orms` in the first two modules, and older ones in the others.
_REGISTRY_MODULES = ("swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm")


class Swift(Adapter):
    def load(self, where: str) -> Callable[..., Any]:
        if "swift" not in sys.modules and importlib.util.find_spec("swift") is None:
            _provide_plugin_imports()
        module = file_of(where)
        name = where.rpartition(":")[2]
        registered: dict[str, Any] = {}
        for holder in (*map(sys.modules.get, _REGISTRY_MODULES), module):
            registered |= getattr(holder, "orms", {})
        target: Any = registered.get(name) or getattr(module, name, None)
        if module is None:  # The function was given as an object.
            target = load_named(where)
        if target is None:
            raise UserError(f"it neither defines nor registers {name}; {suggest(name, [*registered, *vars(module)])}")
        if not issubclass(type(target), type):
            return target
        # ms-swift builds a plugin from its training arguments; here those are the reward's options.
        options = self.options
        self.options = {}
        parameters = inspect.signature(target).parameters
        given = {key: value for key, value in options.items() if key in parameters}
        takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        if "args" in parameters or takes_any_keyword:
            return target(args=SimpleNamespace(**options), **given)
        return target(**options)

    def call(self, argument: list[Sample]) -> tuple[Any, Callable[[Any], Any]]:
        first = argument[0]
        columns = columns_of(argument)
        columns["messages"] = [[*sample.messages, *episode_of(sample)] for sample in argument]
        columns["images"] = LazyColumn(lambda: [_stored(image) for image in first.images], len(argument))
        columns["finish_reason"] = [sample.finish_reason for sample in argument]
        columns["is_truncated"] = [sample.finish_reason == "length" for sample in argument]
        columns["response_token_ids"] = [list(sample._token_ids) for sample in argument]
        columns["trainer_state"] = TrainerState.of(first)
        columns.pop("completions", None)
        return self.call_with([sample.response for sample in argument], **columns), as_scores


def _stored(image: Any) -> dict[str, Any]:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return {"bytes": encoded.getvalue(), "path": None}


class ORM:
    """ms-swift's base class of rewards, which only keeps its arguments."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


def _provide_plugin_imports() -> None:
    """The few names that a plugin imports to declare itself, so that it loads where ms-swift is not installed."""
    names = {"ORM": ORM, "AsyncORM": ORM, "orms": {}, "rm_plugins": {}}
    names |= {"get_logger": lambda *_, **__: logging.getLogger("swift")}
    for name in ("swift", "swift.utils", *_REGISTRY_MODULES):
        module = ModuleType(name, "vlrl's stand-in; install ms-swift for its other names")
        sys.modules[name] = module
        vars(module).update(names, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
