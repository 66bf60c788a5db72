"""`vlrl score`: ready-made responses through a config's rewards."""

import functools
import json
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlrl.commands.common import usable_data
from vlrl.config import Config
from vlrl.config.sections.model import NO_MODEL
from vlrl.data import Dataset
from vlrl.errors import UserError
from vlrl.models.folders import configured_folder
from vlrl.monitoring.records import Records
from vlrl.processing.no_model import NoModelFormat
from vlrl.processing.prompts import PromptFormat
from vlrl.rewards import Router, check_rewards, score_group
from vlrl.rewards.registry import require_box_frame
from vlrl.rewards.router import unanswered_group
from vlrl.runs.folder import evaluation_folder
from vlrl.system.futures import finished
from vlrl.types import Completion, Group, Prompt, ScoredGroup

log = logging.getLogger("vlrl")
_GROUPS_IN_FLIGHT = 64
RowKey = tuple[str, int, str]  # It is a file, a row and a tag, since a config may list a file under several tags.


class _Line(NamedTuple):
    """One line of the responses file."""

    where: str
    file: str
    row: int
    tag: str | None
    response: str


def score(config: Config, responses_path: Path) -> dict[str, Any]:
    if not config.data.evaluates:
        raise UserError("data.eval: list the files whose rows the responses answer")
    check_rewards(config)
    lines = list(_read_responses(responses_path))
    prompt_format = _prompt_format(config)
    with usable_data(config, prompt_format, ["eval"], prompts_model=False) as data, Router(config.domains) as router:
        rows = data.dataset("eval")
        _refuse_environment_rewards(config, rows)
        responses = _responses_by_row(lines, rows)
        router.wait_ready()
        with evaluation_folder(config) as folder, Records(config, folder) as records:
            settings = {"model": config.model.path, "responses": str(responses_path)}
            groups = _scored(config, responses, rows, prompt_format, router)
            return records.evaluation(0, groups, settings, rows.skipped_rows)


def _refuse_environment_rewards(config: Config, rows: Dataset) -> None:
    """No episode is played here, so such a reward would be 0 for every response."""
    for name in rows.rows_by_domain:
        if any(reward.type == "environment" for reward in config.domains[name].rewards):
            raise UserError(
                f"domains.{name}.rewards: the environment reward comes from playing an episode, and vlrl score plays "
                "none. Use vlrl eval, or leave that reward out"
            )


def _prompt_format(config: Config) -> PromptFormat:
    """The model's, if it can be had. It gives the frame of boxes, and counts tokens."""
    if config.model.path != NO_MODEL and config.engine_role.kind.needs_model:
        try:
            folder = configured_folder(config.model, weights=False)
            prompt_format = PromptFormat.for_config(folder, config)
        except UserError as error:
            log.warning("scoring without the model, so every response counts as 0 tokens: %s", error)
        else:
            require_box_frame(config, config.model.box_frame or prompt_format.box_frame)
            return prompt_format
    require_box_frame(config, config.model.box_frame)
    return NoModelFormat(config)


def _responses_by_row(lines: list[_Line], rows: Dataset) -> dict[RowKey, list[str]]:
    responses: dict[RowKey, list[str]] = defaultdict(list)
    find_key = functools.cache(lambda *place: _key(rows.find(*place)))  # Finding a row decodes its images.
    for line in lines:
        try:
            responses[find_key(line.file, line.row, line.tag)].append(line.response)
        except UserError as error:
            raise UserError(f"{line.where}: {error}") from error
    return responses


def _key(prompt: Prompt) -> RowKey:
    return prompt.file, prompt.row, prompt.tag


def _read_responses(path: Path) -> Iterator[_Line]:
    try:
        texts = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--responses {path}: cannot be read as UTF-8 text: {error}") from error
    if not any(map(str.strip, texts)):
        raise UserError(f"--responses {path}: holds no responses")
    for number, text in enumerate(texts, 1):
        if text.strip():
            yield _parse_line(text, f"{path} line {number}")


def _parse_line(text: str, where: str) -> _Line:
    mistake = UserError(f'{where}: should be like {{"file": "test.parquet", "row": 0, "response": "..."}}')
    try:
        fields = json.loads(text)
        line = _Line(where, fields["file"], fields["row"], fields.get("tag"), fields["response"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise mistake from error
    if (type(line.file), type(line.row), type(line.response)) != (str, int, str):
        raise mistake
    if not isinstance(line.tag, str | None):
        raise UserError(f"{where}: its tag should be text")
    return line


def _scored(
    config: Config, responses: dict[RowKey, list[str]], rows: Dataset, prompt_format: PromptFormat, router: Router
) -> Iterator[ScoredGroup]:
    """Every row of the evaluation in order, so that those with no response count too."""
    box_frame = config.model.box_frame or prompt_format.box_frame
    pending: deque[Future[ScoredGroup]] = deque()
    prompts = (prompt for batch in rows.batches(_GROUPS_IN_FLIGHT) for prompt in batch)
    for slot, prompt in enumerate(prompts):
        given = responses.get(_key(prompt))
        if given:
            completions = tuple(_completion(text, prompt_format) for text in given)
            group = Group(slot=slot, prompt=prompt, completions=completions)
            texts = [prompt_format.as_response(text, prompt) for text in given]
            pending.append(score_group(router, group, texts, box_frame, 0.0))
        else:
            pending.append(finished(unanswered_group(config.domains[prompt.domain], slot, prompt)))
        if len(pending) > _GROUPS_IN_FLIGHT:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _completion(response: str, prompt_format: PromptFormat) -> Completion:
    """The response is tokenised only to be counted: the rewards get the text as it was given."""
    ids = prompt_format.tokenize(response)
    return Completion(token_ids=ids, logprobs=np.zeros(len(ids)), finish_reason="stop")
