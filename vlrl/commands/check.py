"""`vlrl check`: what training would refuse, found without loading weights."""

import json
import logging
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
from vlrl.models.families import load_family
from vlrl.models.files import model_folder
from vlrl.models.tensor_check import check_tensors
from vlrl.placement.devices import has_gpu
from vlrl.placement.layout import check_devices
from vlrl.processing.prompts import PromptFormat
from vlrl.types import Prompt

log = logging.getLogger("vlrl")


def check(config: Config, as_json: bool, shown_per_domain: int = 0) -> None:
    """Print the findings, then raise UserError if training (or, with no training data, evaluation) would refuse."""
    if not (splits := splits_of(config)):
        raise UserError("data.train and data.eval are both empty; list at least one file")
    plan = Plan.make(config, trains="train" in splits)
    frozen = {
        name: path for name, path in config.frozen_models.items() if "train" in splits and path != config.model.path
    }
    for name in frozen:
        plan.frozen_format(name)
    # The run may be meant for another machine, so what this one lacks is no mistake in the config.
    extras, elsewhere = plan.missing_extras(), plan.layout.device_type == "cuda" and not has_gpu()
    lacks = list(extras.values())
    if elsewhere and plan.layout.device_count and not config.placement.ray_address:
        lacks.append(f"the run needs {plan.layout.device_count} GPU(s), and this machine has none; see vlrl plan")
    with check_data(config, plan.prompt_format, splits) as data:
        found, refusals = data.as_json(), [data.refusal] if data.refusal else []
        found |= {"missing_extras": list(extras), "warnings": [*found["warnings"], *lacks]}
        for path in dict.fromkeys([config.model.path, *frozen.values()]):
            family = load_family(model_folder(str(path), weights=False))
            refusal, warning = check_tensors(family, family.folder)
            if warning:
                log.warning("%s", warning)
                found["warnings"].append(warning)
            if refusal:
                refusals.append(refusal)
                found["problems"].append({"file": None, "row": None, "message": refusal})
        try:
            if not elsewhere:
                check_devices(config, plan.layout)
            if "train" in splits and not refusals:
                count_steps(config, Sampler(data.dataset("train"), config).trainable_rows)
        except UserError as error:
            refusals.append(str(error))
            found["problems"].append({"file": None, "row": None, "message": str(error)})
        prompts = list(_first_prompts(data, splits, config, shown_per_domain))
        if as_json:
            found["prompts"] = [_record(prompt, plan.prompt_format) for prompt in prompts]
            print(json.dumps(found, indent=1, default=str))
        else:
            shown = (_described(_record(prompt, plan.prompt_format)) for prompt in prompts)
            print(*shown, data.table(), plan.layout.describe(), sep="\n\n")
    if lacks and not as_json:
        print("\nMissing on this machine:", *lacks, sep="\n  ")
    if refusals:
        raise UserError("\n".join(refusals))


def _first_prompts(data: DataCheck, splits: Sequence[Split], config: Config, count: int) -> Iterator[Prompt]:
    """The first prompts of each domain: from training, or from evaluation if it has none there."""
    for name in config.domains:
        if rows := [dataset for dataset in map(data.dataset, splits) if name in dataset.rows_by_domain]:
            yield from rows[0].loader.finish(rows[0].start_loading(rows[0].indices_by_domain[name][:count]))


def _record(prompt: Prompt, prompt_format: PromptFormat) -> dict[str, Any]:
    """The text is decoded from the model's tokens, with one placeholder standing for all of an image's."""
    ids, pixels = prompt_format.collapsed(prompt.token_ids), prompt_format.pixels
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
    # A row's control characters are shown, so that none reaches the terminal as a command.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], "\n".join(lines))
