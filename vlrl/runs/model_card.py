"""The README.md of a trained model: what it was made from, how it was prompted, what it scored, and how to run it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

CARD_FILE = "README.md"
EXAMPLE_QUESTION = "What is the answer?"


@dataclass(frozen=True, kw_only=True)
class DomainUsage:
    """How one domain's prompts were put to the model."""

    name: str
    system_prompt: str | None
    prompt_suffix: str
    example_text: str
    """`EXAMPLE_QUESTION` with the suffix, joined as in training."""
    template_args: Mapping[str, Any]
    pixel_limits: tuple[int, int] | None
    """The fewest and the most pixels of an image. It is None for a text model."""
    processor_args: Mapping[str, Any]
    max_completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """All of the card but the step and its scores."""

    base_name: str
    base_is_on_hub: bool
    method: str
    domains: Sequence[DomainUsage]

    def text(self, step: int, summary: Mapping[str, Any] | None) -> str:
        """`summary` is that of the evaluation after `step`, if there was one."""
        example = self.domains[0]
        metadata = {"library_name": "transformers", "tags": ["vlrl"]}
        metadata["pipeline_tag"] = "image-text-to-text" if example.pixel_limits else "text-generation"
        if self.base_is_on_hub:
            metadata["base_model"] = self.base_name
        sections = [
            f"---\n{yaml.safe_dump(metadata)}---",
            f"# {_inline(self.base_name)}, trained with vlrl",
            f"This is {_inline(self.base_name)} after step {step} of {self.method}.",
            "## Held-out scores",
            _scores(summary),
            "## Prompts",
            "The model does best when it is prompted as it was in training.",
            *map(_prompting, self.domains),
            "## Using it with transformers",
            f"This prompts the model as the domain {_inline(example.name)} did. Run it in this folder.",
            _fenced(_image_example(example) if example.pixel_limits else _text_example(example), "python"),
        ]
        return "\n\n".join(sections) + "\n"


def _scores(summary: Mapping[str, Any] | None) -> str:
    if not summary:
        return "The run did not evaluate the model at this step."
    lines = ["| Domain | Rows | Reward | Accuracy |", "|---|---|---|---|"]
    for name, scores in summary["domains"].items():
        cells = [_inline(name).replace("|", r"\|"), str(scores["rows"])]
        for key in ("reward", "accuracy"):
            cells.append("-" if scores.get(key) is None else f"{scores[key]:.3f}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _prompting(domain: DomainUsage) -> str:
    paragraphs = [f"### {_inline(domain.name)}"]
    if domain.system_prompt is None:
        paragraphs.append("The run set no system prompt.")
    else:
        paragraphs += ["The system prompt is:", _fenced(domain.system_prompt)]
    if domain.prompt_suffix:
        paragraphs += ["Each question is followed by:", _fenced(domain.prompt_suffix)]
    if domain.template_args:
        paragraphs.append(f"The chat template is given {_inline(json.dumps(domain.template_args))}.")
    if domain.pixel_limits:
        least, most = domain.pixel_limits
        paragraphs.append(f"The model is shown {least:,} to {most:,} pixels of each image.")
    if domain.processor_args:
        paragraphs.append(f"The processor is given {_inline(json.dumps(domain.processor_args))}.")
    return "\n\n".join(paragraphs)


def _image_example(domain: DomainUsage) -> str:
    system = domain.system_prompt and [{"type": "text", "text": domain.system_prompt}]
    question = [{"type": "image"}, {"type": "text", "text": domain.example_text}]
    return f"""\
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(".")
model = AutoModelForImageTextToText.from_pretrained(".")
images = [Image.open("image.png").convert("RGB")]
{_messages(system, question)}
text = processor.apply_chat_template(messages, add_generation_prompt=True{_keywords(domain.template_args)})
has_first_token = text.startswith(processor.tokenizer.bos_token or "")
inputs = processor(
    text=[text],
    images=images,
    images_kwargs={dict(domain.processor_args)!r},
    add_special_tokens=not has_first_token,
    return_tensors="pt",
).to(model.dtype)
output = model.generate(**inputs, max_new_tokens={domain.max_completion_tokens}, do_sample=False)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _text_example(domain: DomainUsage) -> str:
    return f"""\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
{_messages(domain.system_prompt, domain.example_text)}
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"{_keywords(domain.template_args)}
)
output = model.generate(**inputs, max_new_tokens={domain.max_completion_tokens}, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _messages(system_content: Any, user_content: Any) -> str:
    messages = [{"role": "user", "content": user_content}]
    if system_content:
        messages.insert(0, {"role": "system", "content": system_content})
    return "\n".join(["messages = [", *(f"    {message!r}," for message in messages), "]"])


def _keywords(arguments: Mapping[str, Any]) -> str:
    return f", **{dict(arguments)!r}" if arguments else ""


def _backticks(text: str, at_least: int) -> str:
    """More backticks than any run of them in the text, so that the text cannot end the code that holds it."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(at_least, longest_run + 1)


def _fenced(text: str, language: str = "text") -> str:
    fence = _backticks(text, at_least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _inline(text: str) -> str:
    one_line = " ".join(text.split())
    ticks = _backticks(one_line, at_least=1)
    padding = " " if "`" in one_line else ""
    return f"{ticks}{padding}{one_line}{padding}{ticks}"
