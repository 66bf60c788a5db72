"""The `data` section: the files, and how their rows become prompts."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vlrl.config.sections.base import (
    MAX_CLIP_FRAMES,
    Auto,
    Count,
    Fraction,
    ImageCount,
    Number,
    Positive,
    Section,
    Seed,
    Text,
    as_list,
)

_MAX_SEEDS = 1_000_000
FramePixels = Annotated[Count, Field(le=4096 * 2160)]
FrameCount = Annotated[Count, Field(le=MAX_CLIP_FRAMES)]


class Columns(Section):
    prompt: Text | None = None
    """The column of the question or the messages. Here and below, null tries the [usual names](data.md#columns)."""
    images: Text | list[Text] | None = None
    """The column of the row's image or images, or a list of such columns."""
    videos: Text | list[Text] | None = None
    """The column of the row's [clip or clips](video.md), or a list of such columns."""
    ground_truth: Text | None = None
    """The column that rewards compare with."""
    tag: Text | None = None
    """The column that picks the row's domain."""
    options: Text | list[Text] | None = None
    """The column of a multiple-choice row's options, or a list of columns that hold one each."""
    system: Text | None = None
    """The column of the row's system message."""
    response: Text | None = None
    """The column of a reference reply, which `vlrl sft` trains on. It is never part of the prompt."""
    context: Text | list[Text] | None = None
    """The columns whose text goes before the question, such as a passage or a hint."""
    history: Text | None = None
    """The column of earlier turns, as messages or as pairs of a question and its reply."""
    tools: Text | None = None
    """The column of the JSON schemas of the tools that the prompt offers."""
    unused: Annotated[list[Text], BeforeValidator(as_list)] = []
    """The columns and message fields that are [left out on purpose](data.md#what-is-not-read). Rewards still get
    these columns. `"*"` stands for all that vlrl would ask about."""


class Keep(Section):
    scores: Text
    """An evaluation's `samples.jsonl`, by which rows are [kept or left out](data.md#subsets)."""
    min_pass_rate: Fraction = 0.0
    """A row is kept only if at least this share of its samples was correct."""
    max_pass_rate: Fraction = 1.0
    """A row is kept only if at most this share of its samples was correct."""


class Source(Section):
    path: Text | None = None
    """A file, a folder, a glob or the name of a data set."""
    seeds: Annotated[list[Seed], Field(min_length=2, max_length=2)] | None = None
    """In place of a path, `[start, stop]` gives rows that are only a `seed`, for an
    [environment](tools.md#environments). `stop` itself is left out, and there are at most a million."""
    tag: Text | None = None
    """Gives all of its rows this tag."""
    limit: Count | None = None
    """Takes a random subset of this many rows."""
    split: Text | None = None
    """The split of a data set or a folder. For one file, it is a workbook's sheet or a value of the `split` column."""
    image_root: Text | None = None
    """The folder where image and video paths start. Null tries the data file's folder, and then the working
    directory."""
    template: Text | None = None
    """A Jinja template over the row's columns, in place of a prompt column."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """Moves this share of its rows to evaluation."""
    decimal_comma: bool | None = None
    """Whether a CSV file's truth such as `12,5` is the number 12.5. Null refuses one in a file with semicolons."""
    keep: Keep | None = None
    columns: Columns = Columns()

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.seeds is None):
            raise ValueError("give either a `path` or `seeds`")
        if self.seeds:
            start, stop = self.seeds
            if not 0 < stop - start <= _MAX_SEEDS:
                raise ValueError(f"`seeds` is [start, stop], with 1 to {_MAX_SEEDS:,} seeds from start up to stop")
            if self.split or self.image_root:
                raise ValueError("`seeds` have no `split` and no `image_root`")
        return self

    @property
    def name(self) -> str:
        """What messages and records call the source."""
        if self.seeds:
            start, stop = self.seeds
            return f"seeds {start} to {stop - 1}"
        return str(self.path)


def _as_source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


Sources = Annotated[list[Annotated[Source, BeforeValidator(_as_source)]], BeforeValidator(as_list)]


class VideoConfig(Section):
    """[Video](video.md#which-frames-the-model-sees) gives each model's defaults, which null stands for."""

    fps: Positive | None = None
    """How many frames are taken from each second of a video."""
    min_frames: FrameCount | None = None
    """The fewest frames of a clip, as long as the video has so many."""
    max_frames: FrameCount | None = None
    """The most frames of a clip. Without it, a clip also loses frames if its prompt would not fit."""
    min_pixels: FramePixels | None = None
    """A smaller frame is enlarged to this area, which can be at most that of a 4K frame."""
    max_pixels: Count | None = None
    """A larger frame is shrunk to this area. Without it, frames are also shrunk if their prompt would not fit."""

    @model_validator(mode="after")
    def _has_ordered_limits(self) -> Self:
        if self.min_frames and self.max_frames and self.min_frames > self.max_frames:
            raise ValueError("`min_frames` is above `max_frames`")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("`min_pixels` is above `max_pixels`")
        return self


class DataConfig(Section):
    """[Data](data.md) describes the formats and the check."""

    train: Sources = []
    """The training sources. Each is a path, or a mapping of the keys below."""
    eval: Sources = []
    """The held-out sources, with the same keys as the training sources."""
    seed: Seed = 42
    """Seeds the rows that `holdout` and `limit` choose. It does not follow `seed`, so runs with different seeds are
    tested on the same rows."""
    min_pixels: Count | None = None
    """A smaller image is enlarged to this area. Null takes `$MIN_PIXELS`, or else the model's limit."""
    max_pixels: Count | None = None
    """A larger image is shrunk to this area. Null takes `$MAX_PIXELS`. Without either, the model's limit applies, and
    a row's images are shrunk further if its prompt would not fit `max_prompt_tokens`."""
    video: VideoConfig = VideoConfig()
    max_prompt_tokens: Count = 2048
    """The longest prompt, with the tokens of its images and clips."""
    max_images_per_prompt: ImageCount = 16
    """A row with more images, or more clips, is a bad row. The limit can be at most 1,024."""
    on_overlong: Literal["error", "skip"] = "error"
    """Whether a longer prompt stops the run (`error`) or is left out (`skip`). Prompts are never cut."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Whether a [bad row](data.md#the-check) stops the run (`error`) or is left out (`skip`)."""
    taught_turns: Literal["all", "last"] = "all"
    """Which of a conversation's assistant turns [`vlrl sft`](research.md#a-supervised-warm-start) teaches."""
    system_prompt_file: Text | None = None
    """A text file with the system message, which replaces a row's own."""
    prompt_suffix: str | None = None
    """Text that follows the last user message, such as the form that the answer should take."""
    chat_template_args: dict[str, Any] = {}
    """Arguments for the model's chat template, such as `{enable_thinking: false}`."""
    workers: Auto | Count = "auto"
    """The number of processes that check rows and decode images. `auto` is one per core, up to 16."""
    timeout_seconds: Positive = 60
    """A data worker that makes no progress for this long is replaced."""
    cache_dir: Text | None = None
    """Where [copies of data files](data.md#cache-and-workers) are kept. Null takes `$VLRL_CACHE_DIR`, or else `vlrl` in
    the user's cache folder."""

    @property
    def evaluates(self) -> bool:
        return bool(self.eval) or any(source.holdout for source in self.train)
