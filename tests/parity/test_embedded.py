"""What only the embedded engine does. tests/parity/test_engines.py has the contract that it shares with vLLM."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import transformers

from tests.support.backends import TEMPERATURE, make_backend, prompt_format_of
from tests.support.embedded import SAMPLING, RehearsingGraphs, finished, generate, make_engine, tokens_of
from tests.support.engines import converse, worst_gap
from tests.support.tiny import Plain, as_work, mixed_prompts
from vlrl.engines.embedded.cache import cache_bytes_per_token
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.engines.embedded.sampling import Stages, row_settings, sample
from vlrl.models.attention import AttentionRule
from vlrl.models.layers import LayerRunner
from vlrl.models.network import Network
from vlrl.types import Request, Sampling


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_5_vl",
        "qwen3_vl",
        "idefics3",
        "internvl",
        "gemma3",
        "gemma4",
        "glm4v",
        "qwen2_vl",
        "llava_onevision",
        "qwen3",
        "llama",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_text",
        "qwen3_vl_moe",
        "qwen3_moe",
    ],
)
def test_logprobs_match_transformers_as_sequences_drop_out(tiny_model, family):
    folder = tiny_model(family)
    groups = generate(make_engine(folder), mixed_prompts(prompt_format_of(folder)))
    lengths = {len(tokens) for tokens in tokens_of(groups)}
    assert len(lengths) > 3
    plain = Plain(folder)
    barred = prompt_format_of(folder).barred_ids
    for group in groups:
        for completion in group.completions:
            expected = plain.logprobs(group.prompt, completion.token_ids, barred=barred).detach().numpy()
            assert completion.logprobs == pytest.approx(expected, abs=1e-4)


class Pass(NamedTuple):
    """The engine's state at one forward pass."""

    cache_bytes: int
    slots: list[int]
    """The slot of each running sequence."""


def watch_passes(engine):
    """Return a list that gains an entry with each of the engine's passes."""
    passes = []

    def note(*_):
        slots = [sequence.job.request.slot for sequence in engine._batch.sequences]
        passes.append(Pass(engine._held_bytes, slots))

    engine._network.decoder.norm.register_forward_hook(note)
    return passes


def bytes_for(tokens, prompt_format):
    return tokens * cache_bytes_per_token(prompt_format.family, torch.float32)


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("cache_tokens", [280, 700, 2000])
def test_neither_a_small_cache_nor_the_padding_of_cuda_graphs_changes_a_completion(tiny_vl, cache_tokens, pads):
    prompt_format = prompt_format_of(tiny_vl)
    engine = make_engine(tiny_vl)
    prompts = [prompt for seed in range(3) for prompt in mixed_prompts(prompt_format, seed)]
    expected = tokens_of(generate(engine, prompts))
    engine.cache_bytes = bytes_for(cache_tokens, prompt_format)
    engine._decoder.pads = pads
    passes = watch_passes(engine)
    assert tokens_of(generate(engine, prompts[::-1])) == expected
    assert max(seen.cache_bytes for seen in passes) <= engine.cache_bytes


@pytest.mark.parametrize("cache_tokens", [900, 4000])
def test_recurrent_states_survive_a_small_cache_and_the_warming_up_of_cuda_graphs(tiny_model, cache_tokens):
    folder = tiny_model("qwen3_5")
    prompt_format = prompt_format_of(folder)
    engine = make_engine(folder)
    prompts = [prompt for seed in range(2) for prompt in mixed_prompts(prompt_format, seed)]
    expected = tokens_of(generate(engine, prompts))
    engine.cache_bytes = bytes_for(cache_tokens, prompt_format)
    engine._decoder.pads = True
    engine._decoder.graphs = RehearsingGraphs()
    passes = watch_passes(engine)
    assert tokens_of(generate(engine, prompts[::-1])) == expected
    assert max(seen.cache_bytes for seen in passes) <= engine.cache_bytes


def test_a_group_stores_its_prompt_once(tiny_vl):
    engine = make_engine(tiny_vl)
    prompt = mixed_prompts(prompt_format_of(tiny_vl))[2]
    passes = watch_passes(engine)
    generate(engine, [prompt])
    token_bytes = 2 * 2 * 2 * 32 * 4  # The factors are keys and values, layers, heads, the head's size and float32.
    completion_tokens = SAMPLING.completions_per_prompt * SAMPLING.max_completion_tokens
    assert passes[0].cache_bytes == token_bytes * (len(prompt.token_ids) + completion_tokens)


def test_prompts_are_admitted_as_sequences_finish(tiny_text):
    prompt_format = prompt_format_of(tiny_text)
    prompt = mixed_prompts(prompt_format)[1]
    engine = make_engine(tiny_text)
    engine.cache_bytes = bytes_for(400, prompt_format)
    passes = watch_passes(engine)
    generate(engine, [replace(prompt, row=row) for row in range(20)])
    largest_batch = max(len(seen.slots) for seen in passes)
    batches_while_prompts_wait = [len(seen.slots) for seen in passes if max(seen.slots) < 19]
    assert 4 < largest_batch < 20
    assert sum(batches_while_prompts_wait) > 0.8 * largest_batch * len(batches_while_prompts_wait)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_the_cache_grows_under_running_sequences(tiny_model, family):
    folder = tiny_model(family)
    engine = make_engine(folder)
    prompts = mixed_prompts(prompt_format_of(folder))
    expected = tokens_of(generate(engine, prompts))
    passes = watch_passes(engine)
    for prompt in prompts:
        engine.submit([Request(slot=prompt.row, prompt=prompt, seed=prompt.row)], SAMPLING)
        with torch.no_grad():
            assert not any(engine._work() for _ in range(3))
    assert tokens_of(finished(engine, 3)) == expected
    assert len({seen.cache_bytes for seen in passes}) == 3
    assert any(len(set(seen.slots)) == 3 for seen in passes)


def test_each_prompt_is_prefilled_once_and_finished_sequences_cost_nothing(tiny_vl):
    engine = make_engine(tiny_vl)
    prompts = mixed_prompts(prompt_format_of(tiny_vl))
    rows = []
    engine._network.decoder.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    tokens = tokens_of(generate(engine, prompts))
    prefill_rows, *decoding_rows = rows
    assert prefill_rows == sum(len(prompt.token_ids) for prompt in prompts)
    assert sum(decoding_rows) == sum(len(completion) - 1 for completion in tokens)


def draw(logits, uniforms, barred, samplings):
    """Sample one token for each row of `logits`, with that row's settings and its random number from 0 to 1."""
    rows = [row_settings(sampling, uniform) for sampling, uniform in zip(samplings, uniforms.tolist(), strict=True)]
    tokens, logprobs = sample(logits, torch.tensor(rows).T, barred, Stages.of(samplings), LayerRunner())
    return tokens.long(), logprobs


@pytest.mark.parametrize("spread", [0.01, 3, 40])
def test_each_row_draws_what_sorting_a_wide_vocabulary_would(spread):
    torch.manual_seed(0)
    options = list(itertools.product((0.7, 1), (None, 1, 50, 9000), (1, 0.95, 0.3, 1e-9))) * 3
    logits = spread * torch.randn(len(options), 5000)
    uniforms = torch.rand(len(options))
    samplings = [
        replace(SAMPLING, temperature=temperature, top_k=top_k, top_p=top_p) for temperature, top_k, top_p in options
    ]
    tokens, _ = draw(logits, uniforms, torch.zeros(5000, dtype=torch.bool), samplings)
    for row, uniform, token, (temperature, top_k, top_p) in zip(logits, uniforms, tokens, options, strict=True):
        scores = transformers.TopKLogitsWarper(top_k or 5000)(None, row[None].double() / temperature)
        chances = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
        assert chances[token] > 0
        assert chances[:token].sum() - 1e-3 < uniform < chances[: token + 1].sum() + 1e-3


def test_tokens_that_tie_with_the_last_of_top_k_stay_and_count_towards_top_p():
    logits = torch.tensor([4.0, 1, 1, 1, 1, 0.5]).log().expand(80, -1)
    barred = torch.zeros(6, dtype=torch.bool)
    for top_p, counts in [(0.7, [40, 10, 10, 10, 10]), (0.45, [80])]:
        sampling = replace(SAMPLING, top_k=2, top_p=top_p)
        tokens, _ = draw(logits, (torch.arange(80) + 0.5) / 80, barred, [sampling] * 80)
        assert tokens.bincount().tolist() == counts


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, 1), (0.6, 5, 1), (1.5, None, 0.7), (0.8, 8, 0.9)]
)
def test_sampling_follows_transformers_distribution(temperature, top_k, top_p):
    torch.manual_seed(0)
    logits = 2 * torch.randn(1, 30)
    barred = torch.arange(30) % 7 == 0
    draws = 20000
    scores = logits.masked_fill(barred, -torch.inf)
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, scores)
    scores = transformers.TopKLogitsWarper(top_k or 30)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    sampling = Sampling(
        completions_per_prompt=1, max_completion_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p
    )
    tokens, logprobs = draw(logits.expand(draws, -1), torch.linspace(0, 1, draws), barred, [sampling] * draws)
    torch.testing.assert_close(torch.bincount(tokens, minlength=30) / draws, scores.softmax(1)[0], atol=2e-4, rtol=0)
    assert scores[0, tokens].isfinite().all()
    torch.testing.assert_close(logprobs, scores.log_softmax(1)[0, tokens])


def test_a_model_that_favours_placeholders_never_samples_one(tiny_model):
    folder = tiny_model("qwen2_5_vl", tied=False)
    prompt_format = prompt_format_of(folder)
    backend = make_backend(folder)
    names = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    favoured = [*prompt_format.tokenizer.convert_tokens_to_ids(names), len(prompt_format.tokenizer)]
    model = backend.network.model
    with torch.no_grad():  # One hidden channel is always large, and votes for the favoured ids.
        model.get_input_embeddings().weight[:, 0] = 30
        model.model.visual.merger.mlp[-1].bias[0] = 30
        model.lm_head.weight[favoured, 0] = 1.5
    engine = EmbeddedEngine(backend.spec.model, LayerRunner(), backend.network)
    groups = generate(engine, mixed_prompts(prompt_format), replace(SAMPLING, temperature=TEMPERATURE))
    assert not set(favoured) & {token for tokens in tokens_of(groups) for token in tokens}
    work = as_work(groups)
    for (slot, index), (_, as_sampled) in backend.logprobs(work).items():
        assert as_sampled == pytest.approx(groups[slot].completions[index].logprobs, abs=1e-4)
    backend._head = replace(backend._head, barred=torch.zeros_like(backend._head.barred))
    for (slot, index), (raw, _) in backend.logprobs(work).items():
        sampled = groups[slot].completions[index].logprobs
        assert (raw < sampled - 2).all(), "the favoured ids should hold most of the raw probability"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "gemma4", "qwen3", "qwen3_5", "qwen3_5_moe"])
def test_an_episodes_earlier_tokens_are_not_computed_again(tiny_model, family):
    folder = tiny_model(family)
    prompt_format = prompt_format_of(folder)
    engine = make_engine(folder)
    engine._stop_ids = frozenset(range(128))  # Only a turn that stops can hold a call.
    computed = []
    engine._network.layers[0].register_forward_pre_hook(lambda _, given: computed.append(given[0].shape[-2]))
    groups = converse(engine, prompt_format, mixed_prompts(prompt_format), tokens=30)
    assert worst_gap(Plain(folder), groups) < 1e-4
    prompt_tokens = sum(len(group.prompt.token_ids) for group in groups)
    episode_tokens = sum(len(tokens) - 1 for tokens in tokens_of(groups))  # Nothing follows from the last token.
    assert sum(computed) == prompt_tokens + episode_tokens


@pytest.mark.parametrize("trouble", ["few rows", "little host memory", "a sync", "padding"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_episodes_are_the_same_whatever_is_left_of_their_cache(tiny_model, family, trouble):
    folder = tiny_model(family)
    prompt_format = prompt_format_of(folder)
    prompts = mixed_prompts(prompt_format)
    engine = make_engine(folder)
    engine._stop_ids = frozenset(range(64))
    expected = tokens_of(converse(engine, prompt_format, prompts))
    engine.abort()
    engine.cache_bytes = bytes_for(600 if trouble == "few rows" else 10_000, prompt_format)
    engine._paused.max_bytes = bytes_for(150 if trouble == "little host memory" else 10_000, prompt_format)
    engine._decoder.pads = trouble == "padding"

    def between_turns():
        if trouble == "a sync":
            engine.finish_update(1, {})

    assert tokens_of(converse(engine, prompt_format, prompts, between_turns)) == expected


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("window", [7, 40])
def test_every_pass_of_the_engine_follows_a_layers_rule(tiny_vl, monkeypatch, window, pads):
    """The trainer is the truth here, since tests/parity/test_attention.py holds it to a dense mask."""
    rules = [AttentionRule(scale=0.3, window=window, sees_whole_image=True), AttentionRule(sees_whole_image=True)]

    def under_the_rules(method):
        def run(*arguments):
            *others, mixing = arguments

            def attention(layer, query, key, value, _):
                return mixing.attention(layer, query, key, value, rules[layer])

            return method(*others, mixing._replace(attention=attention))

        return run

    for name in ("packed_states", "token_states"):
        monkeypatch.setattr(Network, name, under_the_rules(getattr(Network, name)))
    engine = make_engine(tiny_vl)
    engine._stop_ids = frozenset(range(32))
    engine._decoder.pads = pads
    prompt_format = prompt_format_of(tiny_vl)
    groups = converse(engine, prompt_format, mixed_prompts(prompt_format), tokens=30)
    backend = make_backend(tiny_vl, "rollout.temperature=1")
    for (slot, index), (logprobs, _) in backend.logprobs(as_work(groups)).items():
        assert logprobs == pytest.approx(groups[slot].completions[index].logprobs, abs=1e-4)
