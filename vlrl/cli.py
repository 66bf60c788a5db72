"""The command line. Commands import what they need, so that help and config errors answer without torch."""

import argparse
import atexit
import gc
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

import vlrl
from vlrl.config import load_config
from vlrl.errors import RunError, UserError
from vlrl.system.signals import STOP_SIGNALS, handling
from vlrl.system.streams import outlive_readers

Arguments = argparse.Namespace


def _demo(arguments: Arguments) -> None:
    from vlrl.demo import run_demo

    given = [word for word in (arguments.dir, *arguments.overrides) if word]
    has_folder = bool(given) and "=" not in given[0]
    default = "output/demo-zoom" if arguments.task == "zoom" else "output/demo"
    run_demo(Path(given[0] if has_folder else default), given[has_folder:], arguments.task)


def _train(arguments: Arguments) -> None:
    from vlrl.evaluation.run_summary import run_summary

    print(run_summary(vlrl.train(arguments.config, arguments.overrides)))


def _sft(arguments: Arguments) -> None:
    from vlrl.evaluation.run_summary import run_summary

    print(run_summary(vlrl.sft(arguments.config, arguments.overrides)))


def _eval(arguments: Arguments) -> None:
    summary = vlrl.evaluate(arguments.config, arguments.overrides)
    from vlrl.evaluation.summaries import format_summary

    print(format_summary(summary))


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
    config = load_config(arguments.config, arguments.overrides)
    from vlrl.commands.score import score
    from vlrl.evaluation.summaries import format_summary

    print(format_summary(score(config, arguments.responses)))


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
    except metadata.PackageNotFoundError:  # run from a checkout
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vlrl", description="GRPO for vision-language models, from verifiable rewards.")
    parser.add_argument("--version", action="version", version=f"vlrl {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[Arguments], None], job: str, configured: bool = True
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=job, description=job)
        subparser.set_defaults(run=run)
        if configured:
            subparser.add_argument("config", metavar="CONFIG", help="a YAML file")
            subparser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in train.steps=10")
        return subparser

    demo = command("demo", _demo, "make a toy data set and a tiny model, and train it", configured=False)
    demo.add_argument("dir", metavar="DIR", nargs="?", help="default: output/demo, or output/demo-zoom")
    demo.add_argument("--task", choices=["shapes", "zoom"], default="shapes", help="zoom: learn to use a tool")
    demo.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in seed=1")
    command("train", _train, "train")
    command("sft", _sft, "train on each row's response, as a warm start")
    command("eval", _eval, "evaluate model.path on data.eval")
    check = command("check", _check, "check the config and every row, loading no weights")
    check.add_argument("--sft", action="store_true", help="check for vlrl sft: each training row needs a response")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    check.add_argument("--show", metavar="N", type=int, default=0, help="print N prompts of each domain")
    plan = command("plan", _plan, "estimate a run's memory from the config and the model's config.json")
    plan.add_argument("--gpu-gib", metavar="N", type=float, help="one GPU's memory; default: this machine's, or 80")
    plan.add_argument("--json", action="store_true", help="print the estimate as JSON")
    score = command("score", _score, "score ready-made responses to rows of data.eval")
    score.add_argument(
        "--responses", metavar="FILE", type=Path, required=True, help="JSON Lines of file, row, response"
    )
    report = command(
        "report", _report, "write a run's report, also while it goes on, or compare runs", configured=False
    )
    report.add_argument("run_dirs", metavar="RUN", type=Path, nargs="+", help="others are compared with the first")
    report.add_argument(
        "--output", metavar="FILE", type=Path, help="default: RUN/report.html, or comparison.html for several runs"
    )
    export = command("export", _export, "write a checkpoint or finished run as a model folder", configured=False)
    export.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    export.add_argument("dir", metavar="DIR", type=Path)
    export.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter, not the merged model")
    command("serve", _serve, "start the vLLM rollout server")
    translate = command("import", _import, "print another framework's config as a vlrl config", configured=False)
    translate.add_argument("framework", choices=["roll", "swift", "verl", "easyr1", "chatlearn"])
    translate.add_argument(
        "words", metavar="ARGS", nargs=argparse.REMAINDER, help="ROLL's file, or a launcher's arguments"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse stops collecting overrides at the first flag
        if not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    outlive_readers()
    gc.set_threshold(50_000)  # at the default of 700, a quarter of importing torch is spent looking for garbage
    atexit.register(gc.freeze)  # or exiting spends seconds looking for garbage among torch's objects
    log = logging.getLogger("vlrl")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    try:
        with logging_redirect_tqdm([log]), handling(STOP_SIGNALS, signal.default_int_handler):  # all act as Ctrl-C
            arguments.run(arguments)
    except (UserError, RunError, OSError) as error:
        print(f"vlrl: {error}", *filter(None, getattr(error, "__notes__", [])), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("vlrl: interrupted", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
    return 0
