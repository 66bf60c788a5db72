"""`vlrl serve` and `rollout.engine: vllm_server`. Most tests share one real server, which the last of them kills."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
import torch

import vlrl
from tests.support.commands import read_lines, read_metrics
from tests.support.engines import (
    FEW_STEPS,
    GPUS,
    SHARED_DEVICE,
    TOLERANCE,
    Rig,
    assert_both_towers_moved,
    config_tree,
    few_eval_rows,
    generate,
    living,
    model_spec,
    noise_in,
    requests_for,
    responses,
    served,
    worst_gap,
)
from tests.support.tiny import mixed_prompts
from vlrl.config import load_config
from vlrl.engines.vllm.client import VllmServerEngine
from vlrl.errors import RunError, UserError
from vlrl.training import loss
from vlrl.weights import sender

pytestmark = pytest.mark.vllm
TOKEN = "a-test-token"


@pytest.fixture(scope="module")
def server(demo_config, tmp_path_factory):
    """On every address where this process has a network of its own, in which there is only loopback."""
    host = "0.0.0.0" if psutil.net_if_addrs().keys() == {"lo"} else "127.0.0.1"
    logs = tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLRL_SERVER_TOKEN", TOKEN)
        with served(demo_config, logs, ["rollout.vllm.max_model_len=500"], host) as (url, process):
            yield url, process
    assert not (logs / "stdout").read_text()
    assert TOKEN not in (logs / "stderr").read_text()


@pytest.fixture
def on_server(server):
    return ["rollout.engine=vllm_server", f"rollout.server.url={server[0]}", "rollout.server.timeout_seconds=60"]


@pytest.fixture
def demo_model(demo_config):
    return demo_config.parent / "tiny-model"


@contextmanager
def flaky_proxy(url):
    """Passes every request on, but loses the answers to two in five: with a 503, or by hanging up."""
    count = [0]
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = client.request(self.command, self.path, content=body, headers=dict(self.headers))
            with lock:
                count[0] += 1
                turn = count[0] % 5
            if turn != 1:
                self.send_response(503 if turn == 3 else answer.status_code)
                self.end_headers()
                self.wfile.write(b"" if turn == 3 else answer.content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    client = httpx.Client(base_url=url, trust_env=False, timeout=60)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_the_token_guards_every_route(server, on_server, demo_model, monkeypatch):
    with httpx.Client(base_url=server[0], trust_env=False) as client:
        routes = client.get("/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"}).json()["paths"]
        assert {"/update_weights", "/collective_rpc", "/pause", "/inference/v1/generate"} <= routes.keys()
        for headers in ({}, {"Authorization": "Bearer another"}):
            statuses = {
                client.request(how, path, headers=headers).status_code for path in routes for how in routes[path]
            }
            assert statuses == {401}
    monkeypatch.delenv("VLRL_SERVER_TOKEN")
    with pytest.raises(UserError, match=r"refused the token; set \$VLRL_SERVER_TOKEN"):
        VllmServerEngine(load_config(config_tree(demo_model), on_server), model_spec(demo_model), "files")


def test_a_server_for_another_model_or_shorter_sequences_is_refused(on_server, demo_model, tiny_vl):
    with pytest.raises(UserError, match=r"holds another model, .*tiny-model: its text_config\."):
        VllmServerEngine(load_config(config_tree(tiny_vl), on_server), model_spec(tiny_vl), "files")
    longer = load_config(config_tree(demo_model), [*on_server, "data.max_prompt_tokens=900"])
    with pytest.raises(UserError, match="takes 500 tokens, and this run needs 1000"):
        VllmServerEngine(longer, model_spec(demo_model), "files")


def test_the_openai_engine_gets_the_embedded_engines_answers_from_vllms_chat_route(server, demo_config, tmp_path):
    scenes = demo_config.parent / "scenes"
    files = [{"path": str(scenes / f"{tag}-test.parquet"), "limit": 6} for tag in ("counting", "detection", "math")]
    options = [f"data.eval={json.dumps(files)}", "tracking.tensorboard=false"]
    local = vlrl.evaluate(demo_config, [*options, f"output_dir={tmp_path}/local"])
    endpoint = ["rollout.engine=openai", f"rollout.server.url={server[0]}/v1", "model.box_frame=pixels"]
    remote = vlrl.evaluate(demo_config, [*options, *endpoint, f"output_dir={tmp_path}/remote"])
    responses = [
        [sample["response"] for sample in read_lines(tmp_path / name / "eval/step-000000/samples.jsonl")]
        for name in ("local", "remote")
    ]
    assert responses[0] == responses[1]
    assert (remote["domains"], remote["tokens"]) == (local["domains"], local["tokens"])


def test_evaluation_and_training_never_use_the_wrong_weights(on_server, demo_config, demo_model, tmp_path):
    def answers(name, model, engine):
        overrides = [f"model.path={model}", f"output_dir={tmp_path / name}"]
        vlrl.evaluate(demo_config, [*SHARED_DEVICE, *few_eval_rows(demo_config), *engine, *overrides])
        return responses(tmp_path / name)

    before = answers("fresh", demo_model, on_server)  # No run has sent this server weights yet.
    assert before == answers("fresh-embedded", demo_model, [])

    run = vlrl.train(demo_config, [*SHARED_DEVICE, *FEW_STEPS, *on_server, f"output_dir={tmp_path / 'run'}"])
    steps = read_metrics(run)
    assert [step["lag_steps"] for step in steps] == [0] * 4
    assert 0 < max(step["logprob_gap"] for step in steps) < TOLERANCE
    assert_both_towers_moved(demo_config, run)

    with pytest.raises(UserError, match=r"holds other weights than .*tiny-model \(the checksum of"):
        answers("stale", demo_model, on_server)
    assert answers("trained", run, on_server) == answers("trained-embedded", run, []) != before


def test_a_lagged_run_overlaps_and_corrects_for_the_older_weights(on_server, demo_config, tmp_path, monkeypatch):
    weights = []
    real = loss.importance_weights
    monkeypatch.setattr(loss, "importance_weights", lambda *given: weights.append(real(*given)) or weights[-1])
    lagged = ["rollout.max_lag_steps=1", "train.steps=6", "train.learning_rate=4e-4", f"output_dir={tmp_path}"]
    steps = read_metrics(vlrl.train(demo_config, [*SHARED_DEVICE, *FEW_STEPS, *on_server, *lagged]))
    assert len(steps) == 6
    assert {step["lag_steps"] for step in steps} == {0, 1}
    # The gap shows which weights really generated a step, whatever its label says.
    assert all((step["logprob_gap"] > TOLERANCE) == (step["lag_steps"] == 1) for step in steps)
    used = torch.cat(weights)
    assert used.min() < 0.9
    assert 1.1 < used.max() <= 2


def test_lost_answers_are_retried_and_change_nothing(server, on_server, demo_model, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "BUCKET_BYTES", 40_000)  # a bucket that is sent twice holds part of a fused matrix
    with (
        flaky_proxy(server[0]) as url,
        closing(Rig(demo_model, tmp_path / "weights", [*on_server, f"rollout.server.url={url}"])) as rig,
    ):
        rig.update(noise_in("", 0))
        groups = generate(rig.engine, requests_for(mixed_prompts(rig.prompt_format) * 2))
        assert len(groups) == 6
        assert worst_gap(rig.plain, groups) < TOLERANCE


def test_a_run_notices_when_another_takes_the_server(on_server, demo_model, tmp_path):
    with closing(Rig(demo_model, tmp_path / "first", on_server)) as first:
        Rig(demo_model, tmp_path / "second", on_server).close()
        with pytest.raises(RunError, match="no longer holds this run's weights"):
            generate(first.engine, requests_for(mixed_prompts(first.prompt_format)))

        first.engine.begin_update()
        with pytest.raises(UserError, match="a training run is within a sync"):
            VllmServerEngine(first.config, first.model, None)
        with pytest.raises(RunError, match="need a shared file system"):
            first.engine.receive([{"label": "elsewhere", "path": str(tmp_path / "absent")}])


def test_a_server_that_hangs_or_dies_gives_an_error(server, on_server, demo_model, tmp_path):
    with closing(Rig(demo_model, tmp_path / "weights", [*on_server, "rollout.server.timeout_seconds=6"])) as rig:
        requests = requests_for(mixed_prompts(rig.prompt_format))
        process = psutil.Process(server[1].pid)
        descendants = process.children(recursive=True)
        process.suspend()
        with pytest.raises(RunError, match=r"gave no answer in 6 s \(rollout.server.timeout_seconds\)"):
            generate(rig.engine, requests)
        process.kill()
        with pytest.raises(RunError, match=r"the vLLM server at http://127.0.0.1:\d+ has died"):
            generate(rig.engine, requests)
    assert descendants
    assert not living(descendants, 40)


@pytest.mark.skipif(GPUS == 1, reason="takes two devices")
def test_replicas_that_share_the_experts_are_verified_together(tiny_model, tmp_path):
    folder = tiny_model("qwen3_moe")
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(config_tree(folder)))
    with served(config_path, tmp_path, ["rollout.replicas=2"]) as (url, _):
        overrides = ["rollout.engine=vllm_server", f"rollout.server.url={url}", "rollout.server.timeout_seconds=60"]
        with closing(Rig(folder, tmp_path / "weights", overrides)) as rig:
            rig.update(noise_in(".experts.", 0))
            requests = requests_for(mixed_prompts(rig.prompt_format))
            assert worst_gap(rig.plain, generate(rig.engine, requests)) < TOLERANCE
        with pytest.raises(UserError, match=r"holds other weights .*checksum of .*experts"):
            VllmServerEngine(rig.config, rig.model, None)
