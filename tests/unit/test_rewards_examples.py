"""The two worked examples, run through real workers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from vlrl import Sample
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards import Router

EXAMPLES = Path(__file__).parents[2] / "examples"


def score(domain, truth, responses):
    messages = ({"role": "user", "content": "Which animal?"},)
    with Router({"d": domain}) as router:
        router.wait_ready()
        samples = [Sample(response=response, ground_truth=truth, messages=messages) for response in responses]
        return router.submit("d", samples).result()


def test_ocr():
    domain = DomainConfig(rewards=[{"type": f"{EXAMPLES}/ocr_reward.py:ocr", "ignore_case": True}], workers=1)
    outcomes = score(domain, "sitting", ["<think>hm</think><answer> Sitting\n</answer>", "kitten", "", "s" * 10**6])
    assert [outcome.reward for outcome in outcomes] == pytest.approx([1, 1 - 3 / 7, 0, 0])
    assert [outcome.parts["ocr/exact"] for outcome in outcomes] == [1, 0, 0, 0]


@pytest.fixture
def judge_server():
    """Agrees when the reference is in the answer, and is too busy the first time that it sees each answer."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(body["messages"][-1]["content"])
            request = (self.path, self.headers["Authorization"], body["model"], case["question"], case["answer"])
            self.send_response(200 if request in requests else 503)
            requests.append(request)
            verdict = (
                "Hard to say" if "?" in case["answer"] else "Yes." if case["reference"] in case["answer"] else "NO"
            )
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()


def test_judge(judge_server, monkeypatch):
    url, requests = judge_server
    monkeypatch.setenv("JUDGE_API_KEY", "test-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    reward = {"type": f"{EXAMPLES}/judge_reward.py:Judge", "name": "judge", "url": url, "model": "m"}
    domain = DomainConfig(rewards=[reward], workers=1, concurrency=4, retries=1, on_error="mask")
    right, wrong, unclear = score(domain, "cat", ["a cat", "<think>cat</think> a dog", "a cat?"])
    assert (right.parts, wrong.parts) == ({"judge": 1}, {"judge": 0})
    assert unclear.masked and "HARD TO SAY" in unclear.error
    assert [request[:4] for request in requests] == [
        ("/v1/chat/completions", "Bearer test-key", "m", "Which animal?")
    ] * 6
