"""A small OpenAI-style chat server on loopback, whose answers a test scripts."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        answer = server.answer(body)
        with server.lock:
            server.open -= 1
        if isinstance(answer, int):
            self.reply(answer, {"error": {"message": f"status {answer} for {self.headers['Authorization']}"}})
        else:
            message = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
            usage = {"prompt_tokens": 1, "completion_tokens": 5, "total_tokens": 6}
            self.reply(200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_server(answer):
    """`answer(body)` gives the reply's text, its whole message, or an HTTP status to fail with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        server.keys = set()
        server.lock = threading.Lock()
        server.open = server.most_open = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def text_of(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_of(body):
    urls = [part["image_url"]["url"] for part in body["messages"][-1]["content"] if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
