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
from vlrl.errors import UserError
from vlrl.evaluation.samples import plain_json
from vlrl.models.family import Family
from vlrl.models.tensor_check import check_tensors
from vlrl.placement.devices import has_gpu
from vlrl.placement.layout import check_devices
from vlrl.processing.prompts import PromptFormat
from vlrl.types import Prompt


def check(config: Config, as_json: bool, shown_per_domain: int = 0) -> None:
    """Print the findings, then raise UserError if training (or, with no training data, evaluation) would refuse."""
    splits = splits_of(config)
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
        print(*map(_described, records), _printable(data.table()), plan.layout.describe(), sep="\n\n")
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
    """The text is decoded from the model's tokens, with one placeholder standing for all of an image's."""
    ids = prompt_format.collapsed(prompt.token_ids)
    pixels = prompt_format.pixels
    sizes = zip(prompt.original_sizes, prompt.resized_sizes, strict=True)
    return {
        "file": prompt.file,
        "row": prompt.row,
        "domain": prompt.domain,
        "text": prompt_format.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False),
        "tokens": len(prompt.token_ids),
        "ground_truth": plain_json(prompt.ground_truth),
        "images": [{"size": size, "resized": to, "tokens": pixels and pixels.token_count(to)} for size, to in sizes],
    }


def _described(record: dict[str, Any]) -> str:
    lines = ["=== {domain}: {file}, row {row} ({tokens} tokens)".format_map(record), record["text"]]
    for image in record["images"]:
        lines.append(
            "--- image: {size[0]}x{size[1]}, seen at {resized[0]}x{resized[1]} ({tokens} tokens)".format_map(image)
        )
    lines.append(f"--- truth: {json.dumps(record['ground_truth'], ensure_ascii=False)}")
    return _printable("\n".join(lines))


def _printable(text: str) -> str:
    """Spell out a row's control characters, so that none reaches the terminal as a command."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)
