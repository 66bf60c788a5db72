"""`vlrl score`: ready-made responses through a config's rewards."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from vlrl.commands.common import usable_data
from vlrl.config import Config
from vlrl.data import Dataset
from vlrl.errors import UserError
from vlrl.monitoring.records import Records
from vlrl.processing.prompts import PromptFormat
from vlrl.rewards import Router, check_rewards, score_group
from vlrl.runs.folder import evaluation_folder
from vlrl.types import Completion, Group, ScoredGroup

_GROUPS_IN_FLIGHT = 64


def score(config: Config, responses_path: Path) -> dict[str, Any]:
    if not config.data.evaluates:
        raise UserError("data.eval: list the files whose rows the responses answer")
    check_rewards(config)
    lines = list(_read_responses(responses_path))
    prompt_format = PromptFormat.load(config.model.path, config.data.min_pixels, config.data.max_pixels)
    with usable_data(config, prompt_format, ["eval"]) as data, Router(config.domains) as router:
        rows = data.dataset("eval")
        by_row: dict[tuple[str, int], list[str]] = {}
        for where, file, row, response in lines:
            try:
                prompt = rows.find(file, row)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            by_row.setdefault((prompt.file, prompt.row), []).append(response)
        router.wait_ready()
        with evaluation_folder(config) as folder, Records(config, folder) as records:
            settings = {"model": config.model.path, "responses": str(responses_path)}
            groups = _scored(by_row, rows, prompt_format, router)
            return records.evaluation(0, groups, settings, rows.skipped_rows)


def _read_responses(path: Path) -> Iterator[tuple[str, str, int, str]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--responses {path}: cannot be read as UTF-8 text: {error}") from None
    if not any(map(str.strip, lines)):
        raise UserError(f"--responses {path}: holds no responses")
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path} line {number}"
            try:
                found = json.loads(line)
                values = found["file"], found["row"], found["response"]
            except (ValueError, KeyError, TypeError, RecursionError):
                values = None, None, None
            if tuple(map(type, values)) != (str, int, str):
                raise UserError(f'{where}: should be like {{"file": "test.parquet", "row": 0, "response": "..."}}')
            yield where, *values


def _scored(
    by_row: dict[tuple[str, int], list[str]], rows: Dataset, prompt_format: PromptFormat, router: Router
) -> Iterator[ScoredGroup]:
    pending: deque[Future[ScoredGroup]] = deque()
    for slot, ((file, row), responses) in enumerate(by_row.items()):
        # Tokenised only to be counted: the rewards get the text as it was given.
        encodable = (response.encode(errors="replace").decode() for response in responses)
        ids = [
            np.array(prompt_format.tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)
            for text in encodable
        ]
        completions = tuple(Completion(token_ids=i, logprobs=np.zeros(len(i)), finish_reason="stop") for i in ids)
        group = Group(slot=slot, prompt=rows.find(file, row), completions=completions)
        texts = [prompt_format.as_response(text, group.prompt) for text in responses]
        pending.append(score_group(router, group, texts, prompt_format.family.box_frame, 0.0))
        if len(pending) > _GROUPS_IN_FLIGHT:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
