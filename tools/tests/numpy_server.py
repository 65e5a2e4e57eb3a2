"""The NumPy port behind /v1/completions, with faults and bad manners on request."""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
from numpy_faults import Fault, SeededPort
from numpy_port import F32
from varied_port import Freedoms

COMMAND = (sys.executable, "-B", __file__, "{model}", "{port}")
MANNERS = "never-starts exits hangs dies error refuses too-few garbage nan one-token loads"


class LastRowPort(SeededPort):
    """Leaves out work that cannot change the last row's logits."""

    def __init__(self, folder):
        super().__init__(folder)
        self.is_zero = {name: not value.any() for name, value in self.weights.items()}

    def attention(self, r):
        if self.is_zero[f"model.{self.prefix}self_attn.o_proj.weight"]:
            return np.zeros_like(r)
        return super().attention(r)

    def indexer(self, x, groups):
        if len(x) < 8 * self.config["sparse_config"]["topk"]:
            return np.ones((groups, len(x), len(x)), bool)
        return super().indexer(x, groups)

    def feed_forward(self, r):
        kind = "moe" if self.layer in self.config["moe_layer_list"] else "mlp"
        if self.is_zero[f"model.{self.prefix}{kind}.down_proj.weight"]:
            return np.zeros_like(r)
        return super().feed_forward(r[-1:])


class Model:
    def __init__(self, options):
        self.port, self.options = LastRowPort(options.model), options
        self.freedoms = Freedoms.drawn(options.freedoms) if options.freedoms else Freedoms()

    def log_probabilities(self, tokens):
        with np.errstate(all="ignore"):
            self.port.run(tokens, self.options.fault, freedoms=self.freedoms, logits=True)
            logits = self.port.taps["logits"][0]
            return (logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())).astype(F32)

    def complete(self, request):
        manner, tokens, steps = self.options.manner, list(request["prompt"]), []
        for _ in range(1 if manner == "one-token" else request["max_tokens"]):
            values = self.log_probabilities(tokens) * (np.nan if manner == "nan" else 1)
            order = np.argsort(-values)[: 20 if manner == "too-few" else request["logprobs"]]
            steps.append(
                {int(i): float(values[i]) if np.isfinite(values[i]) else None for i in order}
            )
            tokens.append(int(order[0]))
        if self.options.form == "keyed":
            tops = [{f"token_id:{i}": value for i, value in step.items()} for step in steps]
            return {"tokens": [next(iter(top)) for top in tops], "top_logprobs": tops}
        tops = [[{"id": i, "logprob": value} for i, value in step.items()] for step in steps]
        return {"content": [top[0] | {"top_logprobs": top} for top in tops]}


class Handler(BaseHTTPRequestHandler):
    answered = 0

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        options = self.server.model.options
        Handler.answered += 1
        if options.manner == "hangs":
            time.sleep(600)
        if options.manner == "dies" and Handler.answered == 3:
            print("out of memory", flush=True)
            os._exit(7)
        if options.manner == "loads" and Handler.answered < 3:
            return self.reply(503, "Loading model")
        if options.manner == "error":
            return self.reply(500, "an illegal memory access")
        if options.manner == "refuses" or len(request["prompt"]) > options.max_tokens:
            return self.reply(400, "the prompt is too long")
        if options.manner == "garbage":
            return self.reply(200, "<html>")
        return self.reply(
            200, json.dumps({"choices": [{"logprobs": self.server.model.complete(request)}]})
        )

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def fault_of(text):
    name, _, fields = text.partition(" ")
    return Fault(name, **json.loads(fields or "{}"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument(
        "--fault", type=fault_of, help='its id, and its fields, as in: a {"factor": 2}'
    )
    parser.add_argument("--freedoms", type=int, default=0, help="draws the order of its sums")
    parser.add_argument("--form", choices=["listed", "keyed"], default="listed")
    parser.add_argument("--manner", choices=MANNERS.split())
    parser.add_argument("--max-tokens", type=int, default=600)
    parser.add_argument("--daemon", type=Path, help="start one, and write its process id here")
    options = parser.parse_args()
    if options.daemon:
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        options.daemon.write_text(f"{os.getpid()} {daemon.pid}")
    if options.manner == "exits":
        sys.exit("unknown architecture")
    if options.manner == "never-starts":
        time.sleep(600)
    HTTPServer.request_queue_size = 16
    server = HTTPServer(("127.0.0.1", options.port), Handler)
    server.model = Model(options)
    server.serve_forever()


if __name__ == "__main__":
    main()
