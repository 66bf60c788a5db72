"""From checked rows to Prompts: workers read and resize, and this process, which has the tokenizer, tokenises."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlrl.data.images import load_images
from vlrl.data.problems import BadRow
from vlrl.data.read.store import RowStore
from vlrl.data.routing import RowRules
from vlrl.errors import UserError
from vlrl.rollout.tools.tool import offers_tools
from vlrl.types import Message, Prompt, Size
from vlrl.workers.jobs import WorkerPool, reporting

if TYPE_CHECKING:
    from vlrl.processing.prompts import PromptFormat

MIN_ROWS_PER_TASK = 8  # below this, the round trip costs more than small rows do
Pending = list[Future[list[dict[str, Any]]]]


class RowRef(NamedTuple):
    """Where a worker finds one row."""

    store: RowStore
    row: int
    given_tag: str | None
    token_cap: int
    """The cap that the check chose for each image, so that the prompt fits. At 0, there is none."""


class Loader:
    """Turns rows into prompts: workers decode the images, and this process tokenises the text."""

    def __init__(self, pool: WorkerPool, rules: RowRules, prompt_format: PromptFormat) -> None:
        self.pool, self.rules, self.prompt_format = pool, rules, prompt_format

    def encode(self, messages: Sequence[Message], sizes: Sequence[Size], domain: str, has_tools: bool) -> NDArray[Any]:
        found = self.rules.routing.domains[domain]
        return self.prompt_format.encode(messages, sizes, found.template_args, found.tool_schemas if has_tools else ())

    def start(self, refs: Sequence[RowRef]) -> Pending:
        size = max(MIN_ROWS_PER_TASK, -(-len(refs) // self.pool.size))
        parts = (refs[at : at + size] for at in range(0, len(refs), size))
        return [self.pool.submit(load_rows, part, self.rules, about=_described(part)) for part in parts]

    def finish(self, pending: Pending) -> list[Prompt]:
        return [self._prompt(fields) for task in pending for fields in task.result()]

    def _prompt(self, fields: dict[str, Any]) -> Prompt:
        sizes = [(image.shape[1], image.shape[0]) for image in fields["images"]]
        has_tools = offers_tools(self.rules.routing.domains[fields["domain"]].config, fields["columns"])
        token_ids = self.encode(fields["messages"], sizes, fields["domain"], has_tools)
        if len(token_ids) > self.rules.max_prompt_tokens:
            raise UserError(
                f"{fields['file']}, row {fields['row']}: since the check, an image has changed, and the prompt has "
                f"{len(token_ids)} tokens, above data.max_prompt_tokens ({self.rules.max_prompt_tokens})"
            )
        return Prompt(token_ids=token_ids, **fields)


def _described(refs: Sequence[RowRef]) -> str:
    return "loading " + "; ".join(f"{ref.store.file.name}, row {ref.row}" for ref in refs[:MIN_ROWS_PER_TASK])


def load_rows(refs: Sequence[RowRef], rules: RowRules) -> list[dict[str, Any]]:
    """Each row's Prompt fields, but for the token ids."""
    return [_load_row(ref, rules) for ref in reporting(refs)]


def _load_row(ref: RowRef, rules: RowRules) -> dict[str, Any]:
    row = ref.store.read(ref.row)
    tag, domain = rules.routing.route(row, ref.given_tag)
    try:
        originals = load_images(row.images)
        resized = tuple(np.array(rules.pixels[domain.name].resize(image, ref.token_cap)) for image in originals)
    except ValueError as problem:
        reason = f"an image {problem}" if isinstance(problem, BadRow) else f"an image has changed: {problem}"
        raise UserError(f"{ref.store.file.name}, row {ref.row}: since the check, {reason}") from None
    return {
        "file": ref.store.file.name,
        "row": ref.row,
        "tag": tag,
        "domain": domain.name,
        "images": resized,
        "original_sizes": tuple(image.size for image in originals),
        "messages": tuple(domain.messages_for(row)),
        "text_prompt": row.text_prompt and tuple(row.text_prompt),
        "ground_truth": row.ground_truth,
        "columns": row.columns,
        "response": row.response,
        "load_images": partial(load_images, row.images),
    }
