"""`vlrl check`: what training would refuse, found without loading weights."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vlrl.build import Plan
from vlrl.commands.common import count_steps, splits_of
from vlrl.config import Config
from vlrl.data import DataCheck, Sampler, check_data
from vlrl.data.read.splits import Split
from vlrl.errors import UserError, counted
from vlrl.evaluation.samples import plain_json
from vlrl.models.family import Family
from vlrl.models.tensor_check import check_tensors
from vlrl.placement.devices import has_gpu
from vlrl.placement.layout import check_devices
from vlrl.processing.no_model import NoModelFormat
from vlrl.processing.prompts import PromptFormat
from vlrl.types import Prompt


def check(config: Config, as_json: bool, shown_per_domain: int = 0) -> None:
    """Print the findings, then raise UserError if training (or, with no training data, evaluation) would refuse."""
    splits = splits_of(config)
    only_evaluates = f"rollout.engine: {config.rollout.engine} can only evaluate"
    if not config.engine_role.kind.needs_model:
        # An endpoint can only evaluate, so a training config is checked as `vlrl eval` would use it.
        if not config.data.evaluates:
            raise UserError(f"data.eval: list at least one file, since {only_evaluates}")
        splits = ["eval"]
    if not splits:
        raise UserError("data.train and data.eval are both empty; list at least one file")
    plan = Plan.make(config, trains="train" in splits)
    families = [plan.prompt_format.family] if config.engine_role.kind.needs_model else []
    for name, path in config.frozen_models.items():
        if "train" in splits and path != config.model.path:
            families.append(plan.frozen_format(name).family)
    # The run may be meant for another machine, so what this one lacks is no mistake in the config.
    extras = plan.missing_extras()
    lacks = list(extras.values())
    is_for_elsewhere = plan.layout.device_type == "cuda" and not has_gpu()
    if is_for_elsewhere and plan.layout.device_count and not config.placement.ray_address:
        lacks.append(f"the run needs {plan.layout.device_count} GPU(s), and this machine has none; see vlrl plan")

    with check_data(config, plan.prompt_format, splits) as data:
        if config.data.train and "train" not in splits:
            data.add_warning(f"data.train is not checked, since {only_evaluates}")
        for family in families:
            _check_model(family, data)
        try:
            if not is_for_elsewhere:
                check_devices(config, plan.layout)
            if "train" in splits and not data.refusal:
                count_steps(config, Sampler(data.dataset("train"), config).trainable_rows)
        except UserError as error:
            data.add_problem(str(error))
        prompts = _first_prompts(data, splits, config, shown_per_domain)
        records = [_record(prompt, plan.prompt_format) for prompt in prompts]

    if as_json:
        report = data.as_json()
        report.update(missing_extras=list(extras), prompts=records)
        report["warnings"] += lacks
        print(json.dumps(report, indent=1, default=str))
    else:
        print(*map(_described, records), _printable(data.table()), sep="\n\n")
        if config.engine_role.kind.needs_model:
            print(f"\n{plan.layout.describe()}")
        if lacks:
            print("\nMissing on this machine:", *lacks, sep="\n  ")
    if data.refusal:
        raise UserError(_printable(data.refusal))


def _check_model(family: Family, data: DataCheck) -> None:
    findings = check_tensors(family, family.folder)
    if findings.warning:
        data.add_warning(findings.warning)
    if findings.refusal:
        data.add_problem(findings.refusal)


def _first_prompts(data: DataCheck, splits: Sequence[Split], config: Config, count: int) -> Iterator[Prompt]:
    """The first prompts of each domain: from training, or from evaluation if it has none there."""
    for name in config.domains:
        for dataset in map(data.dataset, splits):
            if name in dataset.rows_by_domain:
                yield from dataset.loader.finish(dataset.start_loading(dataset.indices_by_domain[name][:count]))
                break


def _record(prompt: Prompt, prompt_format: PromptFormat) -> dict[str, Any]:
    """The text is decoded from the model's tokens, with one placeholder standing for all of an image's.

    An endpoint has its own template and tokenizer, so there the text is the messages, and no tokens are counted.
    """
    has_tokens = not isinstance(prompt_format, NoModelFormat)
    if has_tokens:
        ids = prompt_format.collapsed(prompt.token_ids, prompt.media)
        text = prompt_format.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
    else:
        text = "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)
    images = []
    for size, resized in zip(prompt.original_sizes, prompt.resized_sizes, strict=True):
        tokens = prompt_format.image_token_count(resized) if has_tokens else None
        images.append({"size": size, "resized": resized, "tokens": tokens})
    videos = []
    for item in prompt.media:
        if item.timing:
            tokens = prompt_format.media_token_count(item.shape) if has_tokens else None
            seconds = [round(second, 3) for second in item.timing.seconds]
            videos.append({"size": item.original_size, "resized": item.size, "seconds": seconds, "tokens": tokens})
    return {
        "file": prompt.file,
        "row": prompt.row,
        "domain": prompt.domain,
        "text": text,
        "tokens": len(prompt.token_ids) if has_tokens else None,
        "ground_truth": plain_json(prompt.ground_truth),
        "images": images,
        "videos": videos,
    }


def _described(record: dict[str, Any]) -> str:
    lines = ["=== {domain}: {file}, row {row}".format_map(record) + _token_note(record), record["text"]]
    for image in record["images"]:
        sizes = "{size[0]}x{size[1]}, seen at {resized[0]}x{resized[1]}".format_map(image)
        lines.append(f"--- image: {sizes}{_token_note(image)}")
    for video in record["videos"]:
        sizes = "{size[0]}x{size[1]}, seen at {resized[0]}x{resized[1]}".format_map(video)
        seconds = video["seconds"]
        frames = f"{counted(len(seconds), 'frame')} from {seconds[0]:g} s to {seconds[-1]:g} s"
        lines.append(f"--- video: {sizes}, {frames}{_token_note(video)}")
    lines.append(f"--- truth: {json.dumps(record['ground_truth'], ensure_ascii=False)}")
    return _printable("\n".join(lines))


def _token_note(record: dict[str, Any]) -> str:
    return "" if record["tokens"] is None else f" ({record['tokens']} tokens)"


def _printable(text: str) -> str:
    """Spell out a row's control characters, so that none reaches the terminal as a command."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)
