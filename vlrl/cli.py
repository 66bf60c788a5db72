"""The command line. Commands import what they need, so that help and config errors answer without torch."""

import argparse
import atexit
import gc
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

import vlrl
from vlrl.config import load_config
from vlrl.errors import RunError, UserError
from vlrl.system.garbage import collect_less_often
from vlrl.system.progress import is_watched
from vlrl.system.secrets import redacted
from vlrl.system.signals import STOP_SIGNALS, handling
from vlrl.system.streams import outlive_readers

Arguments = argparse.Namespace


def _demo(arguments: Arguments) -> None:
    from vlrl.demo import run_demo

    folder = "output/demo" if arguments.task == "shapes" else f"output/demo-{arguments.task}"
    overrides = arguments.overrides
    if arguments.dir and "=" in arguments.dir:  # argparse takes the first override for the optional folder.
        overrides = [arguments.dir, *overrides]
    elif arguments.dir:
        folder = arguments.dir
    run_demo(Path(folder), overrides, arguments.task)


def _train(arguments: Arguments) -> None:
    from vlrl.evaluation.run_summary import run_summary

    print(run_summary(vlrl.train(arguments.config, arguments.overrides)))


def _sft(arguments: Arguments) -> None:
    from vlrl.evaluation.run_summary import run_summary

    print(run_summary(vlrl.sft(arguments.config, arguments.overrides)))


def _eval(arguments: Arguments) -> None:
    # --models takes every later word, overrides too.
    overrides = [word for word in arguments.models if re.match(r"[\w.-]+=", word) and not os.path.exists(word)]
    models = [word for word in arguments.models if word not in overrides]
    if arguments.models and not models:
        raise UserError("--models: name at least one model")
    first_model = models[0] if models else None
    config = load_config(arguments.config, [*arguments.overrides, *overrides], default_model=first_model)
    from vlrl.commands.evaluate import evaluate
    from vlrl.commands.evaluate_models import evaluate_models
    from vlrl.evaluation.run_summary import evaluation_summary, models_summary
    from vlrl.runs.folder import output_folder

    if models:
        print(models_summary(evaluate_models(config, models)))
    else:
        evaluate(config)
        print(evaluation_summary(output_folder(config)))


def _check(arguments: Arguments) -> None:
    config = load_config(arguments.config, arguments.overrides, arguments.sft)
    from vlrl.commands.check import check

    if arguments.show < 0:
        raise UserError(f"--show takes a number of prompts from 0 up, not {arguments.show}")
    check(config, arguments.json, arguments.show)


def _plan(arguments: Arguments) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from vlrl.commands.plan import plan, print_plan

    print_plan(plan(config, arguments.gpu_gib), arguments.json)


def _score(arguments: Arguments) -> None:
    from vlrl.config.sections.model import NO_MODEL

    config = load_config(arguments.config, arguments.overrides, default_model=NO_MODEL)
    from vlrl.commands.score import score
    from vlrl.evaluation.run_summary import evaluation_summary
    from vlrl.runs.folder import output_folder

    score(config, arguments.responses)
    print(evaluation_summary(output_folder(config)))


def _report(arguments: Arguments) -> None:
    from vlrl.commands.report import report

    print(report(arguments.run_dirs, arguments.output))


def _export(arguments: Arguments) -> None:
    from vlrl.commands.export import export

    export(arguments.checkpoint, arguments.dir, arguments.adapter)
    print(arguments.dir)


def _serve(arguments: Arguments) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from vlrl.commands.serve import serve

    serve(config)


def _import(arguments: Arguments) -> None:
    from vlrl.importers import import_recipe

    print(import_recipe(arguments.framework, arguments.words), end="")


def _version() -> str:
    try:
        return metadata.version("vlrl")
    except metadata.PackageNotFoundError:  # vlrl is run from a checkout.
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vlrl",
        description="GRPO for vision-language models, from verifiable rewards.",
        epilog="examples:\n  vlrl demo\n  vlrl train config.yaml train.steps=500\n  vlrl train --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vlrl {_version()}")
    parser.add_argument("--traceback", action="store_true", help="show the cause of any error")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[Arguments], None], job: str, example: str, *, takes_config: bool = True
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name,
            help=job,
            description=job,
            epilog=f"example:\n  vlrl {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run=run)
        # The flag may also follow the command. Without SUPPRESS, its default here would undo one that came before.
        subparser.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        if takes_config:
            subparser.add_argument("config", metavar="CONFIG", help="a YAML file")
            subparser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in train.steps=10")
        return subparser

    job = "make a toy data set and a tiny model, and train it"
    demo = command("demo", _demo, job, "--task zoom seed=1", takes_config=False)
    demo.add_argument("dir", metavar="DIR", nargs="?", help="default: output/demo, or output/demo-TASK")
    demo.add_argument(
        "--task",
        choices=["shapes", "zoom", "maze", "video"],
        default="shapes",
        help="zoom: learn to use a tool; maze: learn to act in an environment; video: learn from motion",
    )
    demo.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in seed=1")

    command("train", _train, "train with GRPO; the same command resumes", "config.yaml train.steps=500")
    command("sft", _sft, "train on each row's response, as a warm start", "config.yaml output_dir=output/sft")

    example = "config.yaml --models base/ 'output/run/checkpoints/step-*' output_dir=output/scores"
    evaluate = command("eval", _eval, "evaluate one model or several on data.eval; the same command resumes", example)
    evaluate.add_argument(
        "--models",
        metavar="MODEL",
        nargs="+",
        default=[],
        help="hub names, runs, checkpoints, adapters or globs of them, in place of model.path",
    )

    check = command("check", _check, "check the config and every row, loading no weights", "config.yaml --show 2")
    check.add_argument("--sft", action="store_true", help="check for vlrl sft: each training row needs a response")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    check.add_argument("--show", metavar="N", type=int, default=0, help="print N prompts of each domain")

    plan = command("plan", _plan, "estimate a run's memory, loading no weights", "config.yaml --gpu-gib 24")
    plan.add_argument("--gpu-gib", metavar="N", type=float, help="one GPU's memory; default: this machine's, or 80")
    plan.add_argument("--json", action="store_true", help="print the estimate as JSON")

    example = "config.yaml --responses responses.jsonl output_dir=output/scored"
    score = command("score", _score, "score ready-made responses to rows of data.eval", example)
    score.add_argument(
        "--responses", metavar="FILE", type=Path, required=True, help="JSON Lines of file, row, response"
    )

    example = "output/scores --output scores.md"
    job = "write a page for one run or several, or a table of scores"
    report = command("report", _report, job, example, takes_config=False)
    report.add_argument("run_dirs", metavar="RUN", type=Path, nargs="+", help="others are compared with the first")
    report.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help="a page (.html) or a table (.md, .csv, .tex); default: RUN/report.html, or comparison.html for several",
    )

    example = "output/run/checkpoints/step-000100 my-model"
    job = "write a checkpoint or a finished run as a model folder"
    export = command("export", _export, job, example, takes_config=False)
    export.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="a checkpoint, or a finished run")
    export.add_argument("dir", metavar="DIR", type=Path, help="a new or empty folder")
    export.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter, not the merged model")

    command("serve", _serve, "start the vLLM rollout server", "config.yaml rollout.replicas=2")

    example = "roll rlvr_megatron.yaml > config.yaml"
    job = "print another framework's config as a vlrl config"
    translate = command("import", _import, job, example, takes_config=False)
    translate.add_argument("framework", choices=["roll", "swift", "verl", "easyr1", "chatlearn"])
    translate.add_argument(
        "words", metavar="ARGS", nargs=argparse.REMAINDER, help="ROLL's file, or a launcher's arguments"
    )
    return parser


def _parse(argv: Sequence[str] | None) -> Arguments:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse stops collecting overrides at the first flag.
        if not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _print_failure(error: BaseException, with_traceback: bool) -> None:
    if with_traceback:
        print(redacted("".join(traceback.format_exception(error))), file=sys.stderr)
    message = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
    print(f"vlrl: {message}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    outlive_readers()
    collect_less_often()
    atexit.register(gc.freeze)  # Otherwise exiting spends seconds looking for garbage among torch's objects.
    if not is_watched():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("vlrl")
    log.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    log.addHandler(handler)
    try:
        # Every signal that asks for a stop acts as Ctrl-C does.
        with logging_redirect_tqdm([log]), handling(STOP_SIGNALS, signal.default_int_handler):
            arguments.run(arguments)
    except (UserError, RunError, OSError, KeyboardInterrupt) as error:
        _print_failure(error, arguments.traceback)
        return 2 if isinstance(error, UserError) else 1
    finally:
        log.removeHandler(handler)
    return 0
