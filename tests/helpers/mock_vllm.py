"""A stand-in for vLLM on loopback, for faults that the real one cannot be made to have on cue."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlvr_lightning.engine.samplers import PlainSampler, Request, SamplerSettings


class MockVllm(ThreadingHTTPServer):
    """`before(server, route, body)` runs ahead of each request, and may return a status to fail with."""

    request_queue_size = 128

    def __init__(self, folder, before=lambda *_: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.before = folder, before
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.lock, self.released = threading.Lock(), threading.Event()
        self.completions = []
        self.restart()

    def restart(self):
        with self.lock:
            self.model, self.label = AutoModelForCausalLM.from_pretrained(self.folder).eval(), "default"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """A client that has given up."""

    def answer(self, route, body):
        if route == "/v1/models":
            return {"data": [{"id": "base"}]}
        if route == "/tokenize":
            return {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=False)}
        if route == "/update_weight_version":
            self.label = body["new_version"]
        if route == "/collective_rpc":
            self.model.load_state_dict(load_file(f"{body['kwargs']['weights_path']}/model.safetensors"), strict=False)
        if route != "/v1/completions":
            return {"success": True, "weight_version": self.label}
        self.completions.append(body)
        request = Request(
            tuple(body["prompt"]), *map(body.get, ("max_tokens", "seed", "temperature", "stop_token_ids"))
        )
        (sample,) = PlainSampler(self.model, SamplerSettings()).sample([request])
        versions = [{"version": self.label}]
        choice = {"token_ids": sample.ids, "logprobs": {"token_logprobs": sample.logprobs}, "weight_versions": versions}
        return {"choices": [choice]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status = self.server.before(self.server, self.path, body)
        with self.server.lock:
            answer = {"error": {"message": "as the test wants"}} if status else self.server.answer(self.path, body)
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
