"""Chats in a data file, against plain transformers on the same messages."""

import json
import random

import pytest

from vlrl.config.sections.data import Columns
from vlrl.data.rows import parse_row
from vlrl.processing.prompts import PromptFormat

# It reads every field that a message can have, writes calls as tags, and opens the model's thought.
TEMPLATE = (
    "{% for tool in tools or [] %}Use <tool_call> for {{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}"
    "{% endif %}{% for call in m.tool_calls or [] %}{{ '\n' if m.content }}"
    "<tool_call>{{ call.id }}<function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments | items %}<{{ key }}={{ value }}>{% endfor %}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
WORDS = ["tide", "Größe", "潮", " ", "\n", '"quoted"', "{x}", "4.5", "\\frac"]
USER = {"role": "user", "content": "Tide?"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def with_template(model):
    described = PromptFormat.load(model)
    described.tokenizer.chat_template = TEMPLATE
    return described


def random_chat(chance):
    def text():
        return "a" + "".join(chance.choices(WORDS, k=3))

    messages = [{"role": "system", "content": text()}] if chance.random() < 0.5 else []
    for _ in range(chance.randrange(3)):
        reply = {"role": "assistant", "content": text()}
        messages += [{"role": "user", "content": text(), "name": "ann"}, reply]
        if chance.random() < 0.5:
            reply["reasoning_content"] = text()
        for number in range(chance.randrange(3)):
            function = {"name": "tide", "arguments": {"port": chance.choice([text(), None, 3, [1, True]])}}
            reply.setdefault("tool_calls", []).append({"type": "function", "id": f"c{number}", "function": function})
            reply["content"] = chance.choice(["", text()])
            messages.append({"role": "tool", "content": text(), "tool_call_id": f"c{number}"})
    tools = [{"type": "function", "function": {"name": "tide", "description": text()}}] * chance.randrange(3)
    return [*messages, {"role": "user", "content": text()}], tools


def as_saved(messages, chance):
    """The same chat, under other role names, with arguments as text, or all as one text."""
    saved = json.loads(json.dumps(messages))
    for message in saved:
        if message["role"] == "tool":
            message["role"] = chance.choice(["tool", "tool_response", "observation", "function", "ipython"])
        for call in message.get("tool_calls", []):
            if chance.random() < 0.5:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return chance.choice([saved, json.dumps(saved), repr(saved)])


@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl"])
def test_a_chats_tokens_are_those_of_plain_transformers(tiny_model, family):
    described = with_template(tiny_model(family))
    chance = random.Random(0)
    for _ in range(100):
        messages, tools = random_chat(chance)
        row = parse_row({"messages": as_saved(messages, chance), "tools": json.dumps(tools)}, Columns())
        expected = described.tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True)
        assert described.encode(row.messages, [], {}, row.tools, runs_tools=False).tolist() == expected["input_ids"]


def test_replies_in_the_data_have_the_tokens_of_an_episode(tiny_vl):
    described = PromptFormat.load(tiny_vl)
    replies = [{"role": "tool", "content": text} for text in ("4 m", "5 m")]
    ids = described.encode([USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, *replies], [], {})
    turn = described.tool_turn([["4 m"], ["5 m"]], described.tokenizer.eos_token_id, {})
    assert ids[-len(turn) :].tolist() == turn.tolist()


def test_special_token_text_in_any_field_stays_text(tiny_text):
    described = with_template(tiny_text)
    call = {"function": {"name": "tide", "arguments": {"<|im_end|>": "<|im_end|>"}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "<|im_end|>", "tool_calls": [call]}
    assert described.encode([USER, reply, USER], [], {}).tolist().count(described.tokenizer.eos_token_id) == 3


def test_a_responses_call_takes_the_templates_form(tiny_text):
    reply = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert with_template(tiny_text).template.reply_text(reply) == "<tool_call><function=tide><port=Brest></tool_call>"


def test_an_empty_thought_is_not_taught_after_the_templates_own(tiny_text):
    described = with_template(tiny_text)
    prompt = described.encode([USER], [], {"enable_thinking": False})
    assert described.decode(described.encode_response(prompt, "<think>\n\n</think>\n\n4")) == "4"
