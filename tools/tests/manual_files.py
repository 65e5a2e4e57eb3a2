"""The files that the manual's commands take for granted: a reader's traces, dumps and engine."""

import json
import re
import shutil

import numpy as np
import tensor_files
from support import ROOT

SMALL = ("mini", "--set", "vocab_size=512")
ENGINE = """\
while [ $# -gt 0 ]; do eval "${1#--}=\\$2"; shift 2; done
exec step5 record --model "$model" --tokens "$tokens" --out "$trace"
"""
TEXT_PORT = """\
[ "$1" = tokenize ] && set -- tokenize --tokenizer tokenizer.json
[ "$1" = detokenize ] && set -- tokenize --tokenizer synth:mini --decode --stream
exec step5 "${@:-parse}" --jsonl
"""


class Files:
    def __init__(self, step5, own_trace, mini_folder):
        self.step5, self.trace, self.mini = step5, own_trace, mini_folder

    def provide(self, block, folder):
        """Makes each of these that the block names and does not find."""
        everywhere = {
            "port.safetensors": self.copy_of(self.trace),
            "run.safetensors": self.copy_of(self.trace),
            "after.safetensors": self.copy_of(self.trace),
            "baseline.json": lambda path: self.step5("diff", path, self.trace, "--accept"),
            "coarse.safetensors": self.with_a_wrong_row(".out"),
            "fine.safetensors": self.with_a_wrong_row(""),
            "step5/": lambda path: path.symlink_to(self.mini),
            "Step-5-Preview-FP8": lambda path: self.step5("synth", *SMALL, "--out", path),
            "tokenizer.json": self.copy_of(self.mini / "tokenizer.json"),
            "map.json": self.first_map,
            "dump": self.raw_dump,
            "output.txt": self.text("Hm.</think>Yes."),
            "prompt.json": self.text("[5, 60, 700]"),
            "tools.json": self.text("[]"),
            "answers.jsonl": self.answers,
            "my-port": self.script(TEXT_PORT),
            "my_port.py": self.text(
                "import os, sys\nos.execlp('step5', 'step5', 'serve', sys.argv[1])"
            ),
        }
        on_page = {
            "README.md": {"port.safetensors": self.with_a_wrong_window},
            "docs/ports.md": {"dump": self.overlay},
            "docs/fixtures.md": {
                "my/config.json": self.copy_of(ROOT / "fixtures/configs/long.json"),
                "port.safetensors": self.trace_of("synth:long:2"),
            },
            "docs/ci.md": {
                "engine": self.script(ENGINE),
                "ci/tokens.json": self.text(json.dumps(self.taps()["tokens"].tolist())),
                "ci/baseline.json": everywhere["baseline.json"],
            },
            "step5 check-weights --help": {"dump": self.overlay},
            "step5 merge --help": {"part-*.json": self.shard_report},
            "step5 check-op --help": {"vectors": self.answered_vectors},
        }
        for name, make in (everywhere | on_page.get(block.page, {})).items():
            is_named = re.search(rf"(?<![\w-])(?<!\w/){re.escape(name)}(?![\w-])", block.text)
            if is_named and not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                make(folder / name)

    def taps(self):
        return tensor_files.load(self.trace)

    def copy_of(self, source):
        return lambda path: shutil.copy(source, path)

    def text(self, content):
        return lambda path: path.write_text(content)

    def script(self, body):
        def make(path):
            path.write_text("#!/bin/sh\n" + body)
            path.chmod(0o755)

        return make

    def trace_of(self, model):
        return lambda path: self.step5(
            "record", "--model", model, "--random-tokens", 4, "--out", path
        )

    def with_a_wrong_row(self, ending):
        def make(path):
            taps = self.taps()
            taps["layers.2.out"][7] += np.float32(0.5)
            tensor_files.save(
                {k: v for k, v in taps.items() if k.endswith((ending, "tokens"))}, path
            )

        return make

    def with_a_wrong_window(self, out):
        """From the simulated port."""
        ids = out.with_name("ids.safetensors")
        self.step5(
            "record", "--model", self.mini, "--random-tokens", 100, "--taps", "embed", "--out", ids
        )
        job = json.loads((ROOT / "tools/tests/samples/job-v1.json").read_text()) | {
            "model": str(self.mini),
            "out": str(out),
            "tokens": tensor_files.load(ids)["tokens"].tolist(),
            "taps": [name for name in self.taps() if not name.endswith(("tokens", "positions"))],
            "prefill": 100,
            "rows": None,
            "last_layer": None,
        }
        out.with_name("job.json").write_text(json.dumps(job))
        self.step5("serve", "--once", "--fault", "window-off-by-one", "job.json", cwd=out.parent)

    def first_map(self, path):
        path.write_text(
            re.search(r"```json\n(.*?)```", (ROOT / "docs/import.md").read_text(), re.S)[1]
        )

    def raw_dump(self, path):
        taps = self.taps()
        path.mkdir()
        np.savetxt(path / "tokens.txt", taps["tokens"], "%d")
        for layer in range(8):
            taps[f"layers.{layer}.out"].tofile(path / f"l_out-{layer}.bin")

    def overlay(self, path):
        name = "model.layers.0.self_attn.q_proj.weight"
        index = json.loads((self.mini / "model.safetensors.index.json").read_text())
        weight = tensor_files.load(self.mini / index["weight_map"][name])[name]
        tensor_files.save({name: weight}, path / "weights.safetensors")

    def answers(self, path):
        cases = self.step5("text-cases", "tokenize").stdout
        path.write_text(
            self.step5("tokenize", "--jsonl", "--tokenizer", self.mini, input=cases).stdout
        )

    def shard_report(self, path):
        self.step5(
            "check",
            "--model",
            "synth:mini",
            self.trace,
            "--shard",
            "0/1",
            "--json",
            path.with_name("part-0.json"),
        )

    def answered_vectors(self, path):
        self.step5("vectors", "select-regions", "--size", "small", "--out", path)
        outputs = shutil.copytree(path, path.with_name("outputs"))
        for expected in list(outputs.rglob("expected.safetensors")):
            expected.rename(expected.with_name("output.safetensors"))
