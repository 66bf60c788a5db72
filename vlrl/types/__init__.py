"""What the stages hand to one another. Reward workers import this package, so it imports nothing heavy.

A row becomes a `Prompt` with its `Media`, and an engine answers a `Request` for it with a `Group` of `Completion`s. A
reward sees each completion as a `Sample` and returns a `Score`. The scores of a completion add up to its `Outcome`, and
a group with its outcomes is a `ScoredGroup`.
"""

from vlrl.types.groups import (
    Completion,
    Ending,
    FinishReason,
    Group,
    Message,
    Prompt,
    Request,
    Sampling,
    Step,
    ToolCall,
    Turn,
    last_success,
    tool_counts,
)
from vlrl.types.media import (
    IMAGE_MARK,
    VIDEO_MARK,
    Content,
    Media,
    MediaShape,
    Size,
    Timing,
    Video,
    shapes_of,
    split_at_marks,
)
from vlrl.types.scores import Box, BoxFrame, Outcome, Sample, Score, ScoredGroup

__all__ = [
    "IMAGE_MARK",
    "VIDEO_MARK",
    "Box",
    "BoxFrame",
    "Completion",
    "Content",
    "Ending",
    "FinishReason",
    "Group",
    "Media",
    "MediaShape",
    "Message",
    "Outcome",
    "Prompt",
    "Request",
    "Sample",
    "Sampling",
    "Score",
    "ScoredGroup",
    "Size",
    "Step",
    "Timing",
    "ToolCall",
    "Turn",
    "Video",
    "last_success",
    "shapes_of",
    "split_at_marks",
    "tool_counts",
]
