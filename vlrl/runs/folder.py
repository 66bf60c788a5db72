"""Claiming a run's folder: one process at a time, never over another run, and back to its last checkpoint."""

import json
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlrl.config import Config, dump_config
from vlrl.errors import UserError
from vlrl.runs.checkpoint import BEST_NAME, Checkpoint, by_step, checkpoints_folder
from vlrl.runs.copies import claim, original_of
from vlrl.runs.earlier import metric_lines, set_all_aside, set_later_steps_aside
from vlrl.runs.migrations import FORMAT_VERSION, as_read_today, read_versioned
from vlrl.runs.settings import EARLIER_DEFAULTS_KEY, Settings, differences
from vlrl.runs.status import STATUS_FILE
from vlrl.system.atomic import remove_leftovers, write_file

log = logging.getLogger("vlrl")
RunFile = dict[str, Any]  # This is what run.json holds.
Comparison = Callable[..., list[str]]  # It takes stored settings and their file, and lists what differs today.
_KINDS = {"train": "a training run", "eval": "an evaluation", "models": "the evaluations of several models"}
_ENTRIES = (
    "config.yaml",
    "eval",
    "images",
    "report.html",
    "suspect-labels.csv",
    STATUS_FILE,
    "metrics.jsonl",
    "rollouts",
    "model",
    "adapter",
)


def output_folder(config: Config) -> Path:
    return Path(config.output_dir).expanduser().absolute()


@contextmanager
def _locked(*folders: Path) -> Iterator[None]:
    """Keep other runs out of these folders. The system drops the locks however the process ends."""
    with ExitStack() as stack:
        for folder in dict.fromkeys(folder.resolve() for folder in folders):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", blocking=False))
            except Timeout as error:
                raise UserError(f"{folder} is in use by another vlrl process; choose another output_dir") from error
            except OSError as error:
                raise UserError(f"cannot write to {folder}: {error.strerror}") from error
        yield


def _owner(folder: Path) -> RunFile | None:
    if (folder / "run.json").exists():
        return read_versioned(folder / "run.json")
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken:
        raise UserError(f"output_dir {folder} holds {taken[0]}, which a run would overwrite; choose another folder")
    return None


def _remove_own_leftovers(folder: Path) -> None:
    """Delete what a killed run was writing. The user's own hidden files may have similar names, and stay."""
    for name in (*_ENTRIES, "run.json", "tracking-id", BEST_NAME):
        remove_leftovers(folder, f"{name}.")
    for place in (folder, folder / "eval", folder / "rollouts"):
        remove_leftovers(place, "step-")


def earlier_defaults(config: Config) -> dict[str, Any]:
    """The defaults that have changed since the run that this config continues began. Empty for a new run."""
    folder = output_folder(config)
    resume = config.checkpoint.resume
    settings: Settings = {}
    if (folder / "run.json").exists():
        run = read_versioned(folder / "run.json")
        if run["kind"] == "train" and (folder / "metrics.jsonl").exists():
            latest = _latest_checkpoint(config, run)
            settings = latest.settings if latest else run["settings"]
    if not settings and resume not in ("auto", "never"):
        settings = Checkpoint.open(Path(resume).expanduser()).settings
    return settings.get(EARLIER_DEFAULTS_KEY, {})


def _mark(folder: Path, config: Config, run: RunFile) -> None:
    (folder / STATUS_FILE).unlink(missing_ok=True)
    write_file(folder / "run.json", json.dumps(run | {"format_version": FORMAT_VERSION}))
    write_file(folder / "config.yaml", dump_config(config))


@contextmanager
def evaluation_folder(config: Config, identity: str | None = None) -> Iterator[Path]:
    """Claim the folder for an evaluation. `identity` stands for all that its results will depend on."""
    folder = output_folder(config)
    with _locked(folder):
        _require_kind(folder, "eval")
        _remove_own_leftovers(folder)
        set_all_aside(folder)
        _mark(folder, config, {"kind": "eval", "identity": identity})
        yield folder


@contextmanager
def models_folder(config: Config, names: Sequence[str]) -> Iterator[Path]:
    """The folder of `vlrl eval --models`, which holds an evaluation's folder under each of `names`."""
    folder = output_folder(config)
    with _locked(folder):
        _require_kind(folder, "models")
        _mark(folder, config, {"kind": "models", "models": list(names)})
        yield folder


def model_folders_of(folder: Path) -> list[Path]:
    """The evaluations within a folder of `vlrl eval --models`. Any other folder stands for itself."""
    run = read_versioned(folder / "run.json") if (folder / "run.json").is_file() else {}
    return [folder / name for name in run.get("models", ())] or [folder]


def _require_kind(folder: Path, kind: str) -> None:
    owner = _owner(folder)
    if owner and owner["kind"] != kind:
        raise UserError(f"output_dir {folder} holds {_KINDS[owner['kind']]}; give another, such as {folder}-{kind}")


@contextmanager
def training_folder(
    config: Config, settings: Settings, total_steps: int, data_modified: Callable[[], float], restarted: bool = False
) -> Iterator[tuple[Path, str, Checkpoint | None]]:
    """Claim the folder for training. This yields the folder, the run's id, and the checkpoint to continue from."""
    folder = output_folder(config)
    saving = config.checkpoint

    def changed_since(stored: Settings, saved: Path, only_fixed: bool = False) -> list[str]:
        stored = as_read_today(stored, saved, settings, config, data_modified)
        return differences(stored, settings, only_fixed=only_fixed)

    written_folders = [folder, checkpoints_folder(config)] if saving.saves else [folder]
    with _locked(*written_folders):
        run = _owner(folder) or {"kind": "train", "id": secrets.token_hex(8), "checkpoint_dirs": [], "origin": None}
        if run["kind"] != "train":
            raise UserError(f"output_dir {folder} holds {_KINDS[run['kind']]}; choose another folder")
        _require_no_shared_checkpoints(config, run)
        latest = _latest_checkpoint(config, run)
        _require_same_run(config, run, latest, changed_since, new_only=saving.resume == "never" and not restarted)
        _require_no_foreign_best(config, run)

        start = latest
        if saving.resume not in ("auto", "never"):
            origin = Path(saving.resume).expanduser().absolute()
            has_saved_since_branching = latest is not None and run["origin"] == str(origin)
            if not has_saved_since_branching:
                start = _named_checkpoint(origin, latest, changed_since)
                run["origin"] = str(origin)
        if start and start.step > total_steps:
            raise UserError(f"{start.folder} is at step {start.step}, past train.steps ({total_steps})")

        if start:
            log.info("resuming from %s", start.folder)
            set_later_steps_aside(folder, start.step)
        else:
            set_all_aside(folder)
        _remove_own_leftovers(folder)
        _remove_own_leftovers(checkpoints_folder(config))
        if start and not (start.folder / "optimizer").exists():
            log.warning("that checkpoint has no optimizer state, so Adam starts anew")
        if saving.dir:
            run["checkpoint_dirs"] = sorted({*run["checkpoint_dirs"], str(checkpoints_folder(config))})
        claim(_checkpoint_places(config, run), folder, run["id"])
        _mark(folder, config, run | {"settings": settings, "total_steps": total_steps})
        yield folder, run["id"], start


def _checkpoint_places(config: Config, run: RunFile) -> list[Path]:
    """Every folder that the run has saved to, since `checkpoint.dir` may change."""
    inside = output_folder(config) / "checkpoints"
    return list(dict.fromkeys([checkpoints_folder(config), inside, *map(Path, run["checkpoint_dirs"])]))


def _latest_checkpoint(config: Config, run: RunFile) -> Checkpoint | None:
    folder = output_folder(config)
    current = checkpoints_folder(config)
    inside = folder / "checkpoints"
    own: list[Checkpoint] = []
    borrowed: list[Checkpoint] = []  # If this run is a copy, these belong to its original.
    for place in _checkpoint_places(config, run):
        saved = by_step(place)
        if original_of(place, folder, run["id"]):  # The original may have gone on since it was copied.
            reached = max((step for step, _ in metric_lines(folder)), default=0)
            borrowed += [Checkpoint.open(path) for step, path in saved.items() if step <= reached]
        elif saved:
            last = Checkpoint.open(saved[max(saved)])
            if place == inside or last.run_id == run["id"]:
                own.append(last)
            elif place == current:
                raise UserError(
                    f"checkpoint.dir: {place} holds the checkpoints of another run; choose another. To continue that "
                    f"run here, also set checkpoint.resume={last.folder}"
                )
    return max(own or borrowed, key=lambda checkpoint: checkpoint.step, default=None)


def _require_same_run(
    config: Config, run: RunFile, latest: Checkpoint | None, changed_since: Comparison, new_only: bool
) -> None:
    folder = output_folder(config)
    if not latest and not (folder / "metrics.jsonl").exists():
        return  # A run that failed before its first step left nothing worth keeping.
    if new_only:
        raise UserError(f"{folder} holds a run; choose another output_dir, or set checkpoint.resume: auto")
    if latest:
        holder = latest.folder
        changed = changed_since(latest.settings, holder / "state.json")
    else:
        holder = folder
        changed = changed_since(run["settings"], holder / "run.json")
    if changed:
        heading = f"{holder} belongs to a run with other settings:"
        raise UserError("\n".join([heading, *changed, "Restore them to resume it, or choose another output_dir"]))
    if not latest and (folder / "model").exists():
        raise UserError(f"{folder} holds a finished run with no checkpoint; choose another output_dir")


def _require_no_shared_checkpoints(config: Config, run: RunFile) -> None:
    """A run that was copied must not write into the checkpoint folder of its original."""
    if not config.checkpoint.saves:
        return
    folder = output_folder(config)
    original = original_of(checkpoints_folder(config), folder, run["id"])
    if original:
        raise UserError(
            f"checkpoint.dir: {checkpoints_folder(config)} holds the checkpoints of {original}, and {folder} is a "
            "copy of that run. Set checkpoint.dir to another folder, or to null; the copy then goes on from where "
            "it was copied, and the original keeps its checkpoints"
        )


def _require_no_foreign_best(config: Config, run: RunFile) -> None:
    best = checkpoints_folder(config) / BEST_NAME
    if config.checkpoint.keep_best and (best / "state.json").exists() and Checkpoint.open(best).run_id != run["id"]:
        raise UserError(f"checkpoint.keep_best: {best} belongs to another run; move it, or set another checkpoint.dir")


def _named_checkpoint(path: Path, latest: Checkpoint | None, changed_since: Comparison) -> Checkpoint:
    named = Checkpoint.open(path)
    changed = changed_since(named.settings, path / "state.json", only_fixed=True)
    if changed:
        raise UserError("\n".join([f"checkpoint.resume: these settings change the meaning of {path}:", *changed]))
    if latest and (latest.run_id, latest.step) != (named.run_id, named.step):
        raise UserError(
            f"checkpoint.resume: continuing {path} here would overwrite the run that has reached {latest.folder}; "
            "continue it in another output_dir, or set checkpoint.resume: auto"
        )
    return named
