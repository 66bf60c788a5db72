"""One contract for every engine, with plain transformers as the truth."""

import json
import os
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.support.clips import clip_prompts, gap_to_trainer
from tests.support.embedded import finished
from tests.support.engines import (
    GPUS,
    TOLERANCE,
    Rig,
    config_tree,
    converse,
    generate,
    noise_in,
    requests_for,
    served,
    worst_gap,
)
from tests.support.tiny import make_prompt, mixed_prompts, noise_image, write_model
from vlrl.errors import RunError
from vlrl.types import Sampling
from vlrl.weights import sender
from vlrl.weights.checksums import checksum

BUCKET_BYTES = 60_000  # so that the parts of each fused matrix arrive in different buckets
SERVER_REPLICAS = min(2, GPUS or 2)
vllm = pytest.mark.vllm
gpu = pytest.mark.gpu
ENGINES = [
    "embedded",
    pytest.param("vllm", marks=vllm),
    pytest.param("vllm_server", marks=vllm),
    pytest.param("vllm ipc", marks=[vllm, gpu]),
    pytest.param("vllm nccl", marks=[vllm, gpu]),
    pytest.param("vllm_server nccl", marks=[vllm, gpu]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With sampling defaults like Qwen's, which no engine may heed."""
    folder = write_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")
    path = folder / "generation_config.json"
    defaults = {"do_sample": True, "repetition_penalty": 5.0, "top_k": 1, "top_p": 0.001, "temperature": 0.1}
    path.write_text(json.dumps(json.loads(path.read_text()) | defaults))
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def started(request, folder, tmp_path_factory):
    engine, route = (*request.param.split(), "files")[:2]
    work = tmp_path_factory.mktemp("engine")
    overrides = [f"rollout.engine={engine}", f"rollout.weight_transfer={route}"]
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(sender, "BUCKET_BYTES", BUCKET_BYTES)
        if route == "nccl":
            if GPUS < 2:
                pytest.skip("NCCL needs two GPUs")
            torch.cuda.init()  # this process keeps the first GPU, and its children see the second
            patch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1])
            overrides.append("rollout.colocate=false")
        if engine == "vllm_server":
            overrides.append(f"rollout.replicas={1 if route == 'nccl' else SERVER_REPLICAS}")
            (work / "config.yaml").write_text(yaml.safe_dump(config_tree(folder)))
            url, _ = stack.enter_context(served(work / "config.yaml", work, overrides))
            overrides += [f"rollout.server.url={url}", "rollout.server.timeout_seconds=60"]
        yield stack.enter_context(closing(Rig(folder, work / "weights", overrides)))


@pytest.fixture
def rig(started):
    """At the stored weights."""
    started.update()
    return started


def token_lists(group):
    return [completion.token_ids.tolist() for completion in group.completions]


def scaled_rows(token_ids, factor):
    def change(name, weight):
        if "embed_tokens" in name:  # the head is tied to them
            weight[list(token_ids)] *= factor
        return weight

    return change


def long_image_prompts(rig, count):
    """Longer than a block of vLLM's prefix cache, which holds 128 tokens on a CPU."""
    text = "<image>" + "Say what you see, at some length. " * 5
    return [make_prompt(rig.prompt_format, text, [noise_image(row, (112, 84))], row) for row in range(count)]


def test_clips_of_different_lengths_get_the_trainers_logprobs(rig):
    groups = generate(rig.engine, requests_for(clip_prompts(rig.prompt_format)))
    assert gap_to_trainer(rig.backend, groups) < TOLERANCE


def test_groups_carry_the_logprobs_of_the_distribution_that_was_sampled(rig):
    requests = requests_for(mixed_prompts(rig.prompt_format))
    groups = generate(rig.engine, requests, completions=4, tokens=12, temperature=0.7, top_k=20, top_p=0.9)
    assert [(g.slot, g.prompt, len(g.completions)) for g in groups] == [(r.slot, r.prompt, 4) for r in requests]
    assert worst_gap(rig.plain, groups, temperature=0.7, top_k=20, top_p=0.9) < TOLERANCE


def test_greedy_completions_take_the_likeliest_allowed_token(rig):
    groups = generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format)), 3, 16, temperature=0)
    for group in groups:
        tokens = group.completions[0].token_ids.tolist()
        logits = rig.plain.logits(group.prompt, tokens).detach()
        logits[:, rig.prompt_format.barred_ids] = -torch.inf
        assert token_lists(group) == [logits.argmax(1).tolist()] * 3


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.6, 6, 1.0), (0.5, None, 0.5)])
def test_samples_follow_the_requested_distribution(rig, temperature, top_k, top_p):
    prompt = make_prompt(rig.prompt_format, "Hi")
    logits = rig.plain.logits(prompt, [0])[0].detach() / temperature
    logits[list(rig.prompt_format.barred_ids)] = -torch.inf
    likelihood, order = logits.softmax(0).sort(descending=True)
    likelihood[top_k or len(order) :] = 0
    likelihood[likelihood.cumsum(0) - likelihood >= top_p] = 0
    likelihood /= likelihood.sum()

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    groups = generate(rig.engine, requests_for([prompt] * 8), 64, 1, **options)
    counts = np.bincount([tokens[0] for group in groups for tokens in token_lists(group)], minlength=len(order))[order]
    assert not counts[likelihood == 0].any()
    # Kolmogorov and Smirnov's bound for 512 draws, at one false alarm in a thousand.
    assert np.abs(counts.cumsum() / 512 - likelihood.cumsum(0).numpy()).max() < 1.95 / 512**0.5


def test_randomness_depends_on_the_seed_and_the_index_alone(rig):
    prompts = mixed_prompts(rig.prompt_format)
    together = generate(rig.engine, requests_for(prompts), completions=4)
    (alone,) = generate(rig.engine, requests_for(prompts)[1:2], completions=2)
    reseeded = generate(rig.engine, requests_for(prompts, seed=1), completions=4)
    assert token_lists(alone) == token_lists(together[1])[:2]
    assert len({tuple(tokens) for group in (together[1], reseeded[1]) for tokens in token_lists(group)}) == 8


def test_placeholders_and_unused_ids_are_never_sampled(rig):
    tokenizer = rig.prompt_format.tokenizer
    barred = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    barred += range(len(tokenizer), 275)
    rig.update(scaled_rows(barred, 8))
    groups = generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format)), completions=4, tokens=16)
    for group in groups:
        assert rig.plain.logits(group.prompt, token_lists(group)[0]).softmax(1)[:, barred].sum(1).mean() > 0.3
        assert not set(barred) & {token for tokens in token_lists(group) for token in tokens}
    assert worst_gap(rig.plain, groups) < TOLERANCE


def test_a_completion_ends_with_its_stop_token_or_at_the_limit(rig):
    stop = rig.prompt_format.tokenizer.eos_token_id
    rig.update(scaled_rows([stop], 4))
    groups = generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format)), completions=16, tokens=6)
    completions = [completion for group in groups for completion in group.completions]
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for completion in completions:
        tokens = completion.token_ids.tolist()
        assert stop not in tokens[:-1]
        assert len(completion.logprobs) == len(tokens) <= 6
        assert tokens[-1] == stop if completion.finish_reason == "stop" else len(tokens) == 6 and tokens[-1] != stop


def test_a_repeated_image_is_seen_by_the_new_tower(rig):
    requests = requests_for(long_image_prompts(rig, 1))
    before = generate(rig.engine, requests)
    rig.update(noise_in("visual", 1))
    assert worst_gap(rig.plain, before) > 0.05
    assert worst_gap(rig.plain, generate(rig.engine, requests)) < TOLERANCE


def test_images_are_reused_over_cycles_of_sleep_and_sync(rig):
    requests = requests_for(long_image_prompts(rig, 4))
    for cycle in range(5):
        rig.update(noise_in("", cycle))
        groups = generate(rig.engine, requests)
        assert len(groups) == 4
        assert worst_gap(rig.plain, groups) < TOLERANCE
        assert {completion.weights_version for group in groups for completion in group.completions} == {rig.version}


@pytest.mark.parametrize("part", ["layers.1.self_attn.k_proj.weight", "blocks.0.mlp.up_proj.weight", "embed_tokens"])
def test_a_sync_that_misses_one_matrix_is_caught(rig, monkeypatch, part):
    send = sender.WeightSender._send
    stale = {name: w.clone() for name, w in rig.backend.weights() if part in name}
    if part == "embed_tokens":
        stale["lm_head.weight"] = next(iter(stale.values())).clone()

    def send_stale(sender, bucket, label):
        return send(sender, {name: stale.get(name, weight) for name, weight in bucket.items()}, label)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=rf"version {rig.version + 1}\b"):
        patch.setattr(sender.WeightSender, "_send", send_stale)
        rig.update(noise_in(part, 2))
    rig.update(noise_in(part, 2))
    assert worst_gap(rig.plain, generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format)))) < TOLERANCE


def test_a_sync_that_was_cut_short_does_not_spoil_the_next(rig, monkeypatch):
    send = sender.WeightSender._send

    def send_until_the_keys(sender, bucket, label):
        if any("layers.1.self_attn.k_proj.weight" in name for name in bucket):
            raise InterruptedError
        return send(sender, bucket, label)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(sender.WeightSender, "_send", send_until_the_keys)
        rig.update(noise_in("", 3))
    rig.update(noise_in("", 4))
    assert worst_gap(rig.plain, generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format)))) < TOLERANCE


def test_groups_arrive_as_they_finish_and_the_rest_can_be_aborted(rig):
    rig.update(scaled_rows(rig.prompt_format.stop_ids, 2))
    prompts = mixed_prompts(rig.prompt_format)
    sampling = Sampling(completions_per_prompt=1, max_completion_tokens=100)
    rig.engine.submit(requests_for(prompts * 8), sampling)
    assert len(finished(rig.engine, 1)) < 24
    rig.engine.abort()
    rig.update(noise_in("", 5))
    groups = generate(rig.engine, requests_for(prompts[::-1]))
    assert [group.prompt for group in groups] == prompts[::-1]
    assert worst_gap(rig.plain, groups) < TOLERANCE


def test_requests_with_other_sampling_join_those_that_run(rig):
    requests = requests_for(mixed_prompts(rig.prompt_format) + long_image_prompts(rig, 1))
    samplings = [
        Sampling(completions_per_prompt=3, max_completion_tokens=60, top_p=0.8),
        Sampling(completions_per_prompt=1, max_completion_tokens=2),
        Sampling(completions_per_prompt=2, max_completion_tokens=70, temperature=0),
        Sampling(completions_per_prompt=5, max_completion_tokens=9, temperature=0.5, top_k=4),
    ]
    alone = []
    together = []
    for request, sampling in zip(requests, samplings, strict=True):
        rig.engine.submit([request], sampling)
        alone += finished(rig.engine, 1)
    for request, sampling in zip(requests, samplings, strict=True):
        rig.engine.submit([request], sampling)
        together += finished(rig.engine, request.slot == 1)
    together += finished(rig.engine, 4 - len(together))
    assert {g.slot: token_lists(g) for g in together} == {g.slot: token_lists(g) for g in alone}
    for group in together:
        sampling = samplings[group.slot]
        drawn_from = {"temperature": sampling.temperature or 1.0, "top_k": sampling.top_k, "top_p": sampling.top_p}
        assert worst_gap(rig.plain, [group], **drawn_from) < TOLERANCE


def test_a_sync_among_running_requests_leaves_nothing_stale_for_later_ones(rig, monkeypatch):
    monkeypatch.setattr(rig.engine, "sleep", lambda: None)  # as on devices of its own
    endless = scaled_rows(rig.prompt_format.stop_ids, 0)
    rig.update(endless)
    early, quick, late = requests_for(long_image_prompts(rig, 1) * 3)
    rig.engine.submit([early], Sampling(completions_per_prompt=2, max_completion_tokens=100, temperature=0.3))
    rig.engine.submit([quick], Sampling(completions_per_prompt=1, max_completion_tokens=1))
    assert [group.slot for group in finished(rig.engine, 1)] == [quick.slot]
    rig.update(noise_in("", 7), lagged=True)
    rig.engine.submit([late], Sampling(completions_per_prompt=2, max_completion_tokens=8))
    across, after = finished(rig.engine, 2)
    assert [group.completions[0].weights_version for group in (across, after)] == [rig.version - 1, rig.version]
    assert worst_gap(rig.plain, [after]) < TOLERANCE < worst_gap(rig.plain, [across], temperature=0.3)


@pytest.mark.parametrize("started", ["embedded"], indirect=True)
def test_files_hold_one_version_in_bounded_buckets(rig):
    rig.update(noise_in("", 6))
    paths = list(rig.weights_folder.iterdir())
    assert all(path.name.startswith(f"version-{rig.version}-") for path in paths)
    buckets = [load_file(path) for path in paths]
    assert all(len(bucket) == 1 or sum(w.nbytes for w in bucket.values()) <= BUCKET_BYTES for bucket in buckets)
    sent = {name: w for bucket in buckets for name, w in bucket.items()}
    truth = rig.plain.model.state_dict()
    assert sent.keys() == truth.keys()
    assert all(torch.equal(sent[name], truth[name]) for name in truth)


def test_every_replica_of_the_server_is_verified(rig, tmp_path):
    if rig.config.engine_role.replicas < 2:
        pytest.skip("for a server with two replicas")
    weights = {name: weight.clone() for name, weight in rig.plain.model.state_dict().items()}
    checksums = {name: checksum(weight) for name, weight in weights.items()}
    save_file(weights, tmp_path / "right")
    weights["model.visual.merger.mlp.0.weight"][0, 0] += 1e-3
    save_file(weights, tmp_path / "wrong")
    rig.engine.begin_update()
    per_replica = [{"label": "all", "path": str(tmp_path / name)} for name in ("right", "wrong")]
    url = f"{rig.config.rollout.server.url}/update_weights"
    httpx.post(url, json={"update_info": per_replica}, trust_env=False, timeout=60).raise_for_status()
    with pytest.raises(RunError, match=r"merger\.mlp\.0\.weight differs"):
        rig.engine.finish_update(1, checksums)


@gpu
def test_a_sleeping_engine_gives_its_memory_back(rig):
    if not rig.config.engine_role.takes_turns:
        pytest.skip("for vLLM on the trainer's GPU")
    awake_free, total = torch.cuda.mem_get_info()
    rig.replicas.release()
    assert torch.cuda.mem_get_info()[0] - awake_free > 0.05 * total


def test_episodes_with_tool_images_match_transformers_over_the_whole_transcript(rig):
    groups = converse(rig.replicas, rig.prompt_format, mixed_prompts(rig.prompt_format))
    assert {len(episode.media) for group in groups for episode in group.completions} == {1, 2, 3}
    assert worst_gap(rig.plain, groups) < TOLERANCE
