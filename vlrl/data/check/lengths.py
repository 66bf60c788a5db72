"""The half of the check that needs the tokenizer: how long a row's prompt is, and whether it fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.data.check.clips import fit_clips, image_shapes
from vlrl.data.check.rows import Inspection
from vlrl.data.clip_table import SampledClip
from vlrl.data.lessons import written_reply
from vlrl.data.prompts import Loader
from vlrl.data.routing import Chat
from vlrl.data.verdicts import Verdict
from vlrl.errors import counted
from vlrl.types import Media, MediaShape

MAX_CHARS_PER_TOKEN = 32
CHARS_PER_COUNT = 100_000  # Tokenising takes some 300 bytes a character, so a huge text is counted in pieces.


@dataclass(frozen=True, slots=True)
class Judgement:
    """Whether a row can be used, and at what length."""

    verdict: Verdict
    problem: str | None = None
    tokens: int = 0
    token_cap: int = 0
    """The most tokens that each image or clip may take, if they were cut down to fit. Otherwise it is 0."""
    clips: Sequence[SampledClip] = ()


def judge(row: Inspection, config: Config, loader: Loader) -> Judgement:
    if row.problem:
        return Judgement(Verdict.BAD, row.problem)
    try:
        least_tokens = _tokens_past_context(row, loader)
        if least_tokens:
            problem = f"the prompt has over {least_tokens:,} tokens, beyond the model's context"
            return Judgement(Verdict.OVERLONG, problem, least_tokens)
        if row.videos:
            judgement = _judge_with_clips(row, loader)
            token_ids = loader.encode(row.chat, _shapes(row, judgement, loader), row.domain)
        else:
            shapes = [loader.prompt_format.stand_in_shape(size) for size in row.resized_sizes]
            token_ids = loader.encode(row.chat, shapes, row.domain)
            judgement = _judge_length(row, len(token_ids), loader)
        if row.lesson and judgement.verdict == Verdict.USABLE:
            lesson_problem = _overlong_lesson(row, token_ids, judgement, config, loader)
            if lesson_problem:
                return Judgement(Verdict.OVERLONG, lesson_problem, len(token_ids))
    except ValueError as error:
        return Judgement(Verdict.BAD, str(error))
    return judgement


def _judge_length(row: Inspection, tokens: int, loader: Loader) -> Judgement:
    """Shrink the images of a prompt that is too long, unless the user has set a limit on their pixels."""
    rules = loader.rules
    limit = rules.max_prompt_tokens
    image_count = len(row.original_sizes)
    if not image_count:
        if tokens <= limit:
            return Judgement(Verdict.USABLE, tokens=tokens)
        problem = f"the prompt has {tokens} tokens, above data.max_prompt_tokens ({limit}); raise it to {tokens}"
        return Judgement(Verdict.OVERLONG, problem, tokens)

    pixels = rules.pixels[row.domain]
    image_tokens = sum(map(loader.prompt_format.image_token_count, row.resized_sizes))
    text_tokens = tokens - image_tokens
    images = counted(image_count, "image")
    if image_count > rules.max_images:
        length = f"the prompt has {tokens} tokens ({image_tokens} from {images})"
        problem = f"has {images}, above data.max_images_per_prompt ({rules.max_images}); {length}"
        return Judgement(Verdict.BAD, problem, tokens)

    token_cap = 0
    fits_images = rules.routing.domains[row.domain].fits_images
    if tokens > limit and fits_images:
        token_cap = pixels.fitting_cap(row.original_sizes, limit - text_tokens)
        fitted_sizes = [pixels.resized_size(size, token_cap) for size in row.original_sizes]
        image_tokens = sum(map(loader.prompt_format.image_token_count, fitted_sizes))
        tokens = text_tokens + image_tokens
    if tokens <= limit:
        return Judgement(Verdict.USABLE, tokens=tokens, token_cap=token_cap)

    if fits_images and token_cap:
        length = f"the prompt has {tokens} tokens ({image_tokens} from {images} at the smallest size)"
        fix = f"raise it to {tokens} or more"
    else:
        length = f"the prompt has {tokens} tokens ({image_tokens} from {images})"
        fix = f"raise it to {tokens} or {'set' if fits_images else 'lower'} data.max_pixels"
    return Judgement(Verdict.OVERLONG, f"{length}, above data.max_prompt_tokens ({limit}); {fix}", tokens)


def _judge_with_clips(row: Inspection, loader: Loader) -> Judgement:
    rules = loader.rules
    if len(row.original_sizes) > rules.max_images:
        images = counted(len(row.original_sizes), "image")
        return Judgement(Verdict.BAD, f"has {images}, above data.max_images_per_prompt ({rules.max_images})")
    fit = fit_clips(row, loader)
    problem = None
    if fit.tokens > rules.max_prompt_tokens:
        frames = counted(sum(clip.shape.frame_count for clip in fit.clips), "frame")
        length = f"the prompt has {fit.tokens} tokens ({sum(clip.tokens for clip in fit.clips)} from {frames} of video)"
        fix = f"raise it to {fit.tokens}, or lower data.video.max_frames or data.video.max_pixels"
        problem = f"{length}, above data.max_prompt_tokens ({rules.max_prompt_tokens}); {fix}"
    return Judgement(Verdict.OVERLONG if problem else Verdict.USABLE, problem, fit.tokens, fit.token_cap, fit.clips)


def _shapes(row: Inspection, judgement: Judgement, loader: Loader) -> list[MediaShape]:
    """The row's images and clips as the model will see them, in the order of their marks."""
    clips = [clip.shape for clip in judgement.clips]
    return row.chat.in_order(image_shapes(row, judgement.token_cap, loader), clips)


def _overlong_lesson(
    row: Inspection, prompt_ids: NDArray[Any], judgement: Judgement, config: Config, loader: Loader
) -> str | None:
    """The last reply must fit a completion, and the whole conversation a prompt and a completion together."""
    assert row.lesson
    completion_tokens = config.completion_tokens(row.domain)
    response = written_reply(row.lesson.exchanges[-1].reply, loader.prompt_format)
    problem = _overlong_response(response, prompt_ids, completion_tokens, loader)
    if problem or len(row.lesson.exchanges) == 1:
        return problem

    stand_ins = [Media.blank(shape) for shape in _shapes(row, judgement, loader)]
    opening_ids, episode = loader.encode_lesson(row.lesson, stand_ins, row.domain)
    tokens = len(opening_ids) + len(episode.token_ids)
    limit = loader.rules.max_prompt_tokens + completion_tokens
    if tokens <= limit:
        return None
    limits = f"data.max_prompt_tokens and rollout.max_completion_tokens together ({limit})"
    return f"the conversation has {tokens} tokens with its earlier thoughts, above {limits}; raise one"


def _overlong_response(response: str, prompt_ids: NDArray[Any], limit: int, loader: Loader) -> str | None:
    counted_part = response[: MAX_CHARS_PER_TOKEN * limit]  # A huge text is refused without tokenising all of it.
    tokens = len(loader.prompt_format.encode_response(prompt_ids, counted_part))
    if tokens <= limit and counted_part == response:
        return None
    length = f"{tokens}" if counted_part == response else f"over {tokens}"
    return f"the response has {length} tokens, above rollout.max_completion_tokens ({limit}); raise it"


def _tokens_past_context(row: Inspection, loader: Loader) -> int:
    """Count a huge text's tokens only until they pass the context, and return that count. Otherwise return 0."""
    text = "".join(message["content"] for message in row.chat.messages)
    limit = max(loader.prompt_format.context_tokens, loader.rules.max_prompt_tokens)
    tokens = 0
    for start in range(0, len(text) - CHARS_PER_COUNT, CHARS_PER_COUNT):
        piece = {"role": "user", "content": text[start : start + CHARS_PER_COUNT]}
        tokens += len(loader.encode(Chat([piece], [], runs_tools=False), [], row.domain))
        if tokens > 1.05 * limit:  # Each piece's count includes the chat template.
            return tokens
    return 0
