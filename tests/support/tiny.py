"""Tiny random models of every family, from transformers' own classes, and plain transformers as the truth."""

import copy
import itertools
import re
from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.processor_families import BUILDERS, ROPE_BY_AXIS, TEXT
from vlrl.demo.model import IMAGE_SETTINGS, byte_tokenizer, save_model, vision_token_ids
from vlrl.training.work import Trajectory, Work
from vlrl.types import Completion, Group, Prompt, shapes_of

DELTA_NET = {
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}


def write_model(folder, model_type, seed=0, tied=True, replies=(), words=(), **shape):
    """Write a model of this type, with `shape` laid over its decoder's config.

    Biases and norms are perturbed, and the head is wider than the tokenizer, so that mistakes show.

    With `replies`, the model answers every prompt with one of them, at random. Each is a tuple of texts, and each text
    becomes one token, whose successors are all the texts that follow it in some reply.
    """
    texts = itertools.chain(words, *replies)
    words = list(dict.fromkeys(text for text in texts if len(text) > 1))  # A single character has a token already.
    shape = {"tie_word_embeddings": tied and not replies, **shape}
    processor = None
    image_settings = None
    if model_type in BUILDERS:
        config, processor = BUILDERS[model_type](words, {"vocab_size": 290 + len(words), **shape})
        tokenizer = processor.tokenizer
    else:
        tokenizer = byte_tokenizer(words)
        text = _decoder_settings(model_type, tokenizer, {"vocab_size": 275 + len(words), **shape})
        config, image_settings = _config(model_type, text, tokenizer)
    config.tie_word_embeddings = shape["tie_word_embeddings"]

    torch.manual_seed(seed)
    model = _auto_class(config).from_config(config)
    with torch.no_grad():
        _perturb(model)
        _script(model, tokenizer, replies, last_prompt_character=":" if model_type == "idefics3" else "\n")
    save_model(model, tokenizer, folder, image_settings)
    if processor:
        processor.save_pretrained(folder)
    if model_type in ("gemma3", "llava_onevision"):
        _name_tower_as_published(folder / "model.safetensors")
    return folder


def _name_tower_as_published(path):
    """Published SigLIP towers lie one level deeper than transformers now saves them, and vLLM reads only those."""
    renamed = {}
    for name, tensor in load_file(path).items():
        published_name = re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
        renamed[published_name] = tensor.clone()
    save_file(renamed, path, {"format": "pt"})


def _decoder_settings(model_type, tokenizer, shape):
    text = TEXT | {"eos_token_id": tokenizer.eos_token_id}
    if "moe" in model_type:  # No matrix of experts is square, so that a missed transposition shows.
        text |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    if model_type == "qwen3":
        text["head_dim"] = 64
    elif model_type == "qwen3_moe":
        text |= {"num_hidden_layers": 3, "mlp_only_layers": [1]}
    elif model_type == "qwen2_5_vl":
        text["rope_parameters"] = ROPE_BY_AXIS
    elif model_type.startswith("qwen3_vl"):
        text |= {"head_dim": 32, "rope_parameters": ROPE_BY_AXIS | {"mrope_interleaved": True}}
    elif model_type.startswith("qwen3_5"):
        rope = ROPE_BY_AXIS | {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
        text |= DELTA_NET | {"head_dim": 32, "rope_parameters": rope}
    text |= shape
    if model_type.startswith("qwen3_5"):
        layers = range(text["num_hidden_layers"])
        text["layer_types"] = ["full_attention" if index % 3 == 1 else "linear_attention" for index in layers]
        if "moe" in model_type:
            text["shared_expert_intermediate_size"] = text.pop("intermediate_size")
    return copy.deepcopy(text)


def _config(model_type, text, tokenizer):
    """The model's config, and its image processor's settings if it has one."""
    tower = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.08}
    tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 128}
    if model_type == "qwen2_5_vl":
        tower["fullatt_block_indexes"] = [1]
        image_settings = IMAGE_SETTINGS
    elif model_type in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"):
        tower["num_position_embeddings"] = 16
        tower["deepstack_visual_indexes"] = [0, 1] if "vl" in model_type else []
        image_settings = IMAGE_SETTINGS | {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "min_pixels": 4096}
    else:
        return transformers.AutoConfig.for_model(model_type, **text), None
    sections = {"text_config": text, "vision_config": tower, **vision_token_ids(tokenizer)}
    return transformers.AutoConfig.for_model(model_type, **sections), image_settings


def _perturb(model):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-4)  # This is a slow decay. Otherwise a state would be forgotten within a few tokens.
        if weight.ndim == 1 or not weight.any():  # Gemma's projector starts at zero, which would hide the image.
            weight += 0.2 * torch.randn_like(weight)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_bias", "std_scale")):
            buffer += 0.2 * torch.rand_like(buffer)


def _script(model, tokenizer, replies, last_prompt_character):
    """Each scripted token gets a hidden dimension that outweighs all that the layers add, and the head reads it."""
    dimensions = {}
    for reply in replies:
        ids = tokenizer.encode("".join([last_prompt_character, *reply, tokenizer.eos_token]))
        assert len(ids) == len(reply) + 2
        for token, following in itertools.pairwise(ids):
            dimension = dimensions.setdefault(token, len(dimensions))
            model.get_input_embeddings().weight[token, dimension] = 100
            model.get_decoder().norm.weight[dimension] = 1
            model.lm_head.weight[following, dimension] = 3


def _auto_class(config):
    vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM


def noise_image(seed, size):
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def make_prompt(prompt_format, text, images=(), row=0, **fields):
    media = tuple(prompt_format.pixels.media(image) for image in images)
    messages = ({"role": "user", "content": text},)
    return Prompt(
        **{"file": "memory", "row": row, "tag": "t", "domain": "d", **fields},
        token_ids=prompt_format.encode(messages, shapes_of(media), {}),
        media=media,
        messages=messages,
    )


def mixed_prompts(prompt_format, seed=0):
    """Text only, one image, and two images, one of them wider than the tower's window."""
    rows = [("What is 2+2?", []), ("<image>Count them.", [(90, 60)]), ("A<image>or<image>?", [(170, 120), (56, 84)])]
    if not prompt_format.pixels:
        rows = [("What is 2+2?", []), ("Hi", []), ("Name a colour that is not red, please.", [])]
    prompts = []
    for row, (text, sizes) in enumerate(rows):
        images = [noise_image([seed, row, *size], size) for size in sizes]
        prompts.append(make_prompt(prompt_format, text, images, row=10 * seed + row))
    return prompts


def random_groups(prompts, seed=0, lengths=(7, 1, 12, 4)):
    """Give each prompt one completion of random tokens for each of `lengths`."""
    random = np.random.default_rng(seed)
    groups = []
    for slot, prompt in enumerate(prompts):
        completions = []
        for length in lengths:
            token_ids = random.integers(0, 256, length)
            logprobs = np.zeros(length, np.float32)
            completions.append(Completion(token_ids=token_ids, logprobs=logprobs, finish_reason="stop"))
        groups.append(Group(slot=slot, prompt=prompt, completions=tuple(completions)))
    return groups


def as_work(groups):
    """The groups as a backend takes them. A trajectory's key is its group's slot and its place in the group."""
    work = []
    for group in groups:
        trajectories = [
            Trajectory((group.slot, member), completion) for member, completion in enumerate(group.completions)
        ]
        work.append(Work(group.prompt, tuple(trajectories)))
    return work


def with_reply(prompt_format, episode, sizes, seed=0):
    """The episode, then a tool's reply with an image of each size."""
    images = [prompt_format.pixels.media(noise_image([seed, *size], size)) for size in sizes]
    reply = prompt_format.tool_turn([["seen", *images]], episode.token_ids[-1], {})
    length = len(episode.token_ids)
    return replace(
        episode,
        token_ids=np.append(episode.token_ids, reply),
        replies=(*episode.replies, range(length, length + len(reply))),
        media=(*episode.media, *images),
    )


def with_turn(episode, turn):
    token_ids = np.append(episode.token_ids, turn.token_ids)
    logprobs = np.append(episode.logprobs, turn.logprobs)
    return replace(episode, token_ids=token_ids, logprobs=logprobs)


def with_episodes(prompt_format, group):
    """Its first three completions go on, after replies that hold 0, 1 and 3 images in all."""
    completions = list(group.completions)
    # A reply is given as the sizes of its images.
    one_reply_of_text = [[]]
    one_reply_with_an_image = [[(60, 90)]]
    two_replies_with_images = [[(120, 60), (56, 56)], [(64, 100)]]
    for index, replies in enumerate([one_reply_of_text, one_reply_with_an_image, two_replies_with_images]):
        for sizes in replies:
            replied = with_reply(prompt_format, completions[index], sizes if prompt_format.pixels else [], index)
            completions[index] = with_turn(replied, group.completions[index - 1])
    return replace(group, completions=tuple(completions))


class Plain:
    """transformers' own processor and forward pass, one whole sequence at a time."""

    def __init__(self, folder, **processor_args):
        self.folder = folder
        self.processor_args = processor_args
        config = transformers.AutoConfig.from_pretrained(folder)
        self.model = _auto_class(config).from_pretrained(folder, dtype=torch.float32)
        if hasattr(config, "audio_config"):  # vlrl does not load these, and the tests compare weights by name.
            self.model.model.audio_tower = None
            self.model.model.embed_audio = None
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.vision = hasattr(config, "vision_config")

    def inputs(self, prompt):
        (message,) = prompt.messages
        if not self.vision:
            return dict(self.processor.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt"))
        parts = []
        for index, text in enumerate(message["content"].split("<image>")):
            if index > 0:
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        text = self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        images = [Image.fromarray(item.frames[0]) for item in prompt.media]
        # vlrl resizes the images of Qwen's own families, and hands those of the others over as they are.
        is_resized = images and self.model.config.model_type not in BUILDERS
        options = {"do_resize": False} if is_resized else self.processor_args
        return dict(self.processor(text=[text], images=images or None, return_tensors="pt", **options))

    def logits(self, prompt, token_ids, media=()):
        """The logits that predict each of `token_ids`, among which stand the placeholders of `media`."""
        assert self.inputs(prompt)["input_ids"][0].tolist() == prompt.token_ids.tolist()
        with_all_media = prompt
        if media:  # Only this prompt's pixels are used, since its token ids are replaced below.
            all_media = prompt.media + media
            marks = {"role": "user", "content": "<image>" * len(all_media)}
            with_all_media = replace(prompt, messages=(marks,), media=all_media)
        inputs = self.inputs(with_all_media)
        ids = torch.tensor([[*prompt.token_ids, *token_ids]], dtype=torch.long)
        inputs["input_ids"] = ids
        inputs["attention_mask"] = torch.ones_like(ids)
        # Without the tokens' types, Gemma would quietly make its images causal.
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = (ids == self.model.config.image_token_id).long()
        return self.model(**inputs).logits[0, -len(token_ids) - 1 : -1]

    def sampled_logprobs(self, prompt, episode, temperature=1.0, barred=(), **cuts):
        """One pass over the whole transcript, of which the tools' replies are then left out."""
        replied = set(itertools.chain(*episode.replies))
        written = [place for place in range(len(episode.token_ids)) if place not in replied]
        return self.logprobs(prompt, episode.token_ids, temperature, barred, episode.media, **cuts)[written]

    def logprobs(self, prompt, token_ids, temperature=1.0, barred=(), media=(), top_k=None, top_p=1.0):
        logits = self.logits(prompt, token_ids, media) / temperature
        logits = logits.index_fill(1, torch.tensor(barred, dtype=torch.long), -torch.inf)
        logits = cut_by_transformers(logits, top_k, top_p)
        return logits.log_softmax(-1)[range(len(token_ids)), np.array(token_ids).tolist()]


def cut_by_transformers(logits, top_k, top_p):
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits
