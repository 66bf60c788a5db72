"""Every domain's tools: from the calls that a turn holds to their replies."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vlrl.config.sections.domains import DomainConfig
from vlrl.errors import UserError
from vlrl.models.pixels import PixelRule
from vlrl.rollout.tools.context import ToolContext
from vlrl.rollout.tools.signature import check_arguments
from vlrl.rollout.tools.syntax import parse_call
from vlrl.rollout.tools.tool import Reply, ToolRequest, tool_schemas, tools_of
from vlrl.system.futures import awaited
from vlrl.system.secrets import redacted
from vlrl.types import IMAGE_MARK, BoxFrame, Content, Prompt, ToolCall
from vlrl.workers.pool import Limits, PoolSpec
from vlrl.workers.supervisor import Supervisor

MAX_CALLS_PER_TURN = 8
_MAX_ERROR_CHARS = 500
MAX_CHARS_PER_TOKEN = 32  # A longer reply cannot fit, and is not worth sending or tokenising.
_DEEPEYES_ZOOM = "image_zoom_in_tool"  # The system prompts of DeepEyes' rows call the tool by this name.


class Toolbox:
    """Tools run in worker processes on this machine, under their domain's `workers` and `timeout_seconds`."""

    def __init__(
        self, domains: Mapping[str, DomainConfig], pixels: Mapping[str, PixelRule], box_frame: BoxFrame | None
    ) -> None:
        self._pixels = pixels
        self._box_frame = box_frame
        self._schemas = {name: tool_schemas(name, domain) for name, domain in domains.items()}
        self._indices = {name: _indices_by_name(domain) for name, domain in domains.items()}
        specs = {
            name: PoolSpec(f"domains.{name}.tools", Limits.of(domain), tools_of(domain))
            for name, domain in domains.items()
            if domain.tools
        }
        self.workers = Supervisor("tool", specs)

    async def run(
        self, prompt: Prompt, written: Sequence[str], max_images: int, max_tokens: int
    ) -> list[tuple[ToolCall, Content]]:
        """Each call's record, and what the model is shown for it. One runs after another, as they are written."""
        done = []
        for text in written[:MAX_CALLS_PER_TURN]:
            call, shown = await self._call(prompt, text, max_images, max_tokens * MAX_CHARS_PER_TOKEN)
            done.append((call, shown))
            max_images -= call.image_count
        if len(written) > MAX_CALLS_PER_TURN:
            done.append(_refused(ToolCall(), f"only the first {MAX_CALLS_PER_TURN} calls of a turn are run"))
        return done

    async def _call(self, prompt: Prompt, written: str, max_images: int, max_chars: int) -> tuple[ToolCall, Content]:
        schemas = self._schemas[prompt.domain]
        indices = self._indices[prompt.domain]
        call = ToolCall()
        try:
            name, arguments = parse_call(written, {name: schemas[index] for name, index in indices.items()})
            call = ToolCall(name=name, arguments=arguments)
            if name not in indices:
                known = ", ".join(schema["function"]["name"] for schema in schemas)
                raise UserError(f"there is no such tool; the tools are: {known}")
            check_arguments(schemas[indices[name]], arguments)
        except UserError as error:
            return _refused(call, str(error))
        context = ToolContext(
            original_sizes=prompt.original_sizes, resized_sizes=prompt.resized_sizes, box_frame=self._box_frame
        )
        loader = pickle.dumps(prompt.load_images)
        pixels = self._pixels.get(prompt.domain)
        request = ToolRequest(arguments, context, loader, pixels, max_images, max_chars)
        results_by_call = await awaited(self.workers.submit(prompt.domain, [(indices[name], request)]))
        (reply,) = results_by_call[0]
        if not isinstance(reply, Reply):  # Only the user sees the traceback, since it may hold paths or secrets.
            call, shown = _refused(call, "the tool failed")
            return replace(call, error=reply, tool_failed=True), shown
        if reply.error is not None:
            return _refused(call, redacted(reply.error))
        parts = [_valid(part) if isinstance(part, str) else part for part in reply.parts]
        text = "".join(part if isinstance(part, str) else IMAGE_MARK for part in parts)
        images = [part for part in parts if not isinstance(part, str)]
        return replace(call, reply=text, image_count=len(images)), parts


def _indices_by_name(domain: DomainConfig) -> dict[str, int]:
    aliases = [(_DEEPEYES_ZOOM, index) for index, tool in enumerate(domain.tools) if tool.type == "zoom"]
    return dict(aliases) | {tool.label: index for index, tool in enumerate(domain.tools)}


def _refused(call: ToolCall, reason: str) -> tuple[ToolCall, Content]:
    reason = _valid(reason[:_MAX_ERROR_CHARS])
    return replace(call, reply=f"Error: {reason}", error=reason), [f"Error: {reason}"]


def _valid(text: str) -> str:
    """A tokenizer cannot take lone surrogates."""
    return text.encode(errors="replace").decode()
