"""What only the embedded engine does. tests/parity/test_engines.py has the contract that it shares with vLLM."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.backends import TEMPERATURE, make_backend, prompt_format_of
from tests.support.embedded import SAMPLING, RehearsingGraphs, finished, generate, make_engine, tokens_of
from tests.support.engines import converse, worst_gap
from tests.support.tiny import Plain, mixed_prompts
from vlrl.engines.embedded.cache import cache_bytes_per_token
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.engines.embedded.sampling import Stages, row_settings, sample
from vlrl.models.attention import AttentionRule
from vlrl.models.layers import LayerRunner
from vlrl.models.network import Network
from vlrl.training.work import Trajectory, Work
from vlrl.types import Request, Sampling


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_5_vl",
        "qwen3_vl",
        "idefics3",
        *("internvl", "gemma3", "gemma4", "glm4v", "qwen2_vl", "llava_onevision"),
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
    groups, plain = generate(make_engine(folder), mixed_prompts(prompt_format_of(folder))), Plain(folder)
    assert len(set(map(len, tokens_of(groups)))) > 3
    barred = prompt_format_of(folder).barred_ids
    for group in groups:
        for completion in group.completions:
            expected = plain.logprobs(group.prompt, completion.token_ids, barred=barred).detach().numpy()
            assert completion.logprobs == pytest.approx(expected, abs=1e-4)


def watch_batches(engine):
    """The cache's size, and the slots with running sequences, at each pass."""
    seen = []

    def note(*_):
        seen.append((engine._held_bytes, [sequence.job.request.slot for sequence in engine._batch.sequences]))

    engine._network.decoder.norm.register_forward_hook(note)
    return seen


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("cache_tokens", [280, 700, 2000])
def test_neither_a_small_cache_nor_the_padding_of_cuda_graphs_changes_a_completion(tiny_vl, cache_tokens, pads):
    described, engine = prompt_format_of(tiny_vl), make_engine(tiny_vl)
    prompts = [prompt for seed in range(3) for prompt in mixed_prompts(described, seed)]
    expected = tokens_of(generate(engine, prompts))
    engine.cache_bytes = cache_tokens * cache_bytes_per_token(described.family, torch.float32)
    engine._decoder.pads, seen = pads, watch_batches(engine)
    assert tokens_of(generate(engine, prompts[::-1])) == expected
    assert max(size for size, _ in seen) <= engine.cache_bytes


@pytest.mark.parametrize("cache_tokens", [900, 4000])
def test_recurrent_states_survive_a_small_cache_and_the_warming_up_of_cuda_graphs(tiny_model, cache_tokens):
    described, engine = prompt_format_of(tiny_model("qwen3_5")), make_engine(tiny_model("qwen3_5"))
    prompts = [prompt for seed in range(2) for prompt in mixed_prompts(described, seed)]
    expected = tokens_of(generate(engine, prompts))
    engine.cache_bytes = cache_tokens * cache_bytes_per_token(described.family, torch.float32)
    engine._decoder.pads, engine._decoder.graphs, seen = True, RehearsingGraphs(), watch_batches(engine)
    assert tokens_of(generate(engine, prompts[::-1])) == expected
    assert max(size for size, _ in seen) <= engine.cache_bytes


def test_a_group_stores_its_prompt_once(tiny_vl):
    engine, prompt = make_engine(tiny_vl), mixed_prompts(prompt_format_of(tiny_vl))[2]
    seen = watch_batches(engine)
    generate(engine, [prompt])
    token_bytes = 2 * 2 * 2 * 32 * 4  # keys and values, layers, heads, head size, float32
    assert seen[0][0] == token_bytes * (len(prompt.token_ids) + 4 * 20)


def test_prompts_are_admitted_as_sequences_finish(tiny_text):
    engine, prompt = make_engine(tiny_text), mixed_prompts(prompt_format_of(tiny_text))[1]
    engine.cache_bytes = 400 * cache_bytes_per_token(prompt_format_of(tiny_text).family, torch.float32)
    seen = watch_batches(engine)
    generate(engine, [replace(prompt, row=row) for row in range(20)])
    rows = max(len(slots) for _, slots in seen)
    while_waiting = [len(slots) for _, slots in seen if max(slots) < 19]
    assert 4 < rows < 20 and sum(while_waiting) > 0.8 * rows * len(while_waiting)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_the_cache_grows_under_running_sequences(tiny_model, family):
    engine, prompts = make_engine(tiny_model(family)), mixed_prompts(prompt_format_of(tiny_model(family)))
    expected, seen = tokens_of(generate(engine, prompts)), watch_batches(engine)
    for prompt in prompts:
        engine.submit([Request(slot=prompt.row, prompt=prompt, seed=prompt.row)], SAMPLING)
        with torch.no_grad():
            assert not any(engine._work() for _ in range(3))
    assert tokens_of(finished(engine, 3)) == expected
    assert len({size for size, _ in seen}) == 3 and any(len(set(slots)) == 3 for _, slots in seen)


def test_each_prompt_is_prefilled_once_and_finished_sequences_cost_nothing(tiny_vl):
    engine, prompts, rows = make_engine(tiny_vl), mixed_prompts(prompt_format_of(tiny_vl)), []
    engine._network.decoder.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    tokens = tokens_of(generate(engine, prompts))
    assert rows[0] == sum(len(prompt.token_ids) for prompt in prompts)
    assert sum(rows[1:]) == sum(len(completion) - 1 for completion in tokens)


def draw(logits, uniforms, barred, samplings):
    settings = torch.tensor(list(map(row_settings, samplings, uniforms.tolist()))).T
    tokens, logprobs = sample(logits, settings, barred, Stages.of(samplings), LayerRunner())
    return tokens.long(), logprobs


@pytest.mark.parametrize("spread", [0.01, 3, 40])
def test_each_row_draws_what_sorting_a_wide_vocabulary_would(spread):
    torch.manual_seed(0)
    options = [(t, k, p) for t in (0.7, 1) for k in (None, 1, 50, 9000) for p in (1, 0.95, 0.3, 1e-9)] * 3
    logits, uniforms = spread * torch.randn(len(options), 5000), torch.rand(len(options))
    samplings = [replace(SAMPLING, temperature=t, top_k=k, top_p=p) for t, k, p in options]
    tokens, _ = draw(logits, uniforms, torch.zeros(5000, dtype=torch.bool), samplings)
    for row, uniform, token, (temperature, top_k, top_p) in zip(logits, uniforms, tokens, options, strict=True):
        scores = transformers.TopKLogitsWarper(top_k or 5000)(None, row[None].double() / temperature)
        chances = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
        assert chances[token] > 0 and chances[:token].sum() - 1e-3 < uniform < chances[: token + 1].sum() + 1e-3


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
    logits, barred, draws = 2 * torch.randn(1, 30), torch.arange(30) % 7 == 0, 20000
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, logits.masked_fill(barred, -torch.inf))
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 30)(None, scores))
    sampling = Sampling(
        completions_per_prompt=1, max_completion_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p
    )
    tokens, logprobs = draw(logits.expand(draws, -1), torch.linspace(0, 1, draws), barred, [sampling] * draws)
    torch.testing.assert_close(torch.bincount(tokens, minlength=30) / draws, scores.softmax(1)[0], atol=2e-4, rtol=0)
    assert scores[0, tokens].isfinite().all()
    torch.testing.assert_close(logprobs, scores.log_softmax(1)[0, tokens])


def test_a_model_that_favours_placeholders_never_samples_one(tiny_model):
    folder = tiny_model("qwen2_5_vl", tied=False)
    described, backend = prompt_format_of(folder), make_backend(folder)
    names = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    favoured = [*described.tokenizer.convert_tokens_to_ids(names), len(described.tokenizer)]
    model = backend.network.model
    with torch.no_grad():  # one hidden channel is always large, and votes for the favoured ids
        model.get_input_embeddings().weight[:, 0] = 30
        model.model.visual.merger.mlp[-1].bias[0] = 30
        model.lm_head.weight[favoured, 0] = 1.5
    engine = EmbeddedEngine(backend.spec.model, LayerRunner(), backend.network)
    groups = generate(engine, mixed_prompts(described), replace(SAMPLING, temperature=TEMPERATURE))
    assert not set(favoured) & {token for tokens in tokens_of(groups) for token in tokens}
    work = [Work(g.prompt, tuple(Trajectory((g.slot, i), c) for i, c in enumerate(g.completions))) for g in groups]
    for (slot, index), (_, as_sampled) in backend.logprobs(work).items():
        assert as_sampled == pytest.approx(groups[slot].completions[index].logprobs, abs=1e-4)
    backend._head = replace(backend._head, barred=torch.zeros_like(backend._head.barred))
    for (slot, index), (raw, _) in backend.logprobs(work).items():
        sampled = groups[slot].completions[index].logprobs
        assert (raw < sampled - 2).all(), "the favoured ids should hold most of the raw probability"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "gemma4", "qwen3", "qwen3_5", "qwen3_5_moe"])
def test_an_episodes_earlier_tokens_are_not_computed_again(tiny_model, family):
    folder, computed = tiny_model(family), []
    engine, described = make_engine(folder), prompt_format_of(folder)
    engine._stop_ids = frozenset(range(128))  # only a turn that stops can hold a call
    engine._network.layers[0].register_forward_pre_hook(lambda _, given: computed.append(given[0].shape[-2]))
    groups = converse(engine, described, mixed_prompts(described), tokens=30)
    assert worst_gap(Plain(folder), groups) < 1e-4
    fed = [len(g.prompt.token_ids) + sum(len(episode.token_ids) - 1 for episode in g.completions) for g in groups]
    assert sum(computed) == sum(fed)


@pytest.mark.parametrize("trouble", ["few rows", "little host memory", "a sync", "padding"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_episodes_are_the_same_whatever_is_left_of_their_cache(tiny_model, family, trouble):
    described, engine = prompt_format_of(tiny_model(family)), make_engine(tiny_model(family))
    prompts, token_bytes = mixed_prompts(described), cache_bytes_per_token(described.family, torch.float32)
    engine._stop_ids = frozenset(range(64))
    expected = tokens_of(converse(engine, described, prompts))
    engine.abort()
    engine.cache_bytes = token_bytes * (600 if trouble == "few rows" else 10_000)
    engine._paused.max_bytes = token_bytes * (150 if trouble == "little host memory" else 10_000)
    engine._decoder.pads = trouble == "padding"
    found = converse(engine, described, prompts, lambda: trouble == "a sync" and engine.finish_update(1, {}))
    assert tokens_of(found) == expected


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("window", [7, 40])
def test_every_pass_of_the_engine_follows_a_layers_rule(tiny_vl, monkeypatch, window, pads):
    """The trainer is the truth here, since tests/parity/test_attention.py holds it to a dense mask."""
    rules = [AttentionRule(0.3, window, True, False), AttentionRule(sees_whole_image=True)]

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
    described = prompt_format_of(tiny_vl)
    groups = converse(engine, described, mixed_prompts(described), tokens=30)
    work = [Work(g.prompt, tuple(Trajectory((g.slot, i), c) for i, c in enumerate(g.completions))) for g in groups]
    for (slot, index), (logprobs, _) in make_backend(tiny_vl, "rollout.temperature=1").logprobs(work).items():
        assert logprobs == pytest.approx(groups[slot].completions[index].logprobs, abs=1e-4)
