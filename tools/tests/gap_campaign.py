"""Measures `step5 check` on traces of layer outputs alone, written by the NumPy port."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensor_files
from harsh_weights import make_harsh, text_like_tokens
from numpy_faults import CATALOGUED, Fault, SeededPort
from numpy_port import F32
from tensor_files import BF16
from varied_port import PLAIN, PRECISIONS, Freedoms, layer_outputs, profile_of

VOCABULARY = 128896
HARSH_VOCABULARY = 1024  # the embedding and the head would be most of each checkpoint


class Step5Error(Exception):
    pass


@dataclass
class Campaign:
    """One model and prompt. Files that `folder` already holds are not made again."""

    step5: str
    folder: Path
    seed: int = 1
    length: int = 100
    precision: str = "none"
    freedoms: Freedoms = PLAIN
    harsh: bool = False
    bf16_dump: bool = False

    def call(self, *args, statuses=(0,)):
        command = [str(each) for each in (self.step5, *args)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in statuses:
            raise Step5Error(f"{' '.join(command)}: status {done.returncode}\n{done.stderr}")
        return done.stdout

    def kept(self, name, write):
        """A file gets its name only when it is whole, so an interrupted run leaves no bad one."""
        path = self.folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                write(Path(scratch, path.name))
                Path(scratch, path.name).rename(path)
        return path

    def synth(self, path, *settings):
        self.call("synth", "mini", "--seed", self.seed, "--out", path, *settings)

    @property
    def model(self):
        def write(path):
            self.synth(path, "--set", f"vocab_size={HARSH_VOCABULARY}")
            make_harsh(path, self.seed)

        if self.harsh:
            return self.kept(f"harsh-model-{self.seed}", write)
        return f"synth:mini:{self.seed}"

    @property
    def profile(self):
        text = json.dumps(profile_of(self.precision))
        return self.kept(f"{self.precision}.profile.json", lambda path: path.write_text(text))

    @functools.cached_property
    def port(self):
        if self.harsh:
            return SeededPort(self.model)
        with tempfile.TemporaryDirectory() as scratch:
            self.synth(Path(scratch, "mini"))
            return SeededPort(Path(scratch, "mini"))

    @property
    def tokens(self):
        random = np.random.default_rng([self.seed, *b"tokens"])
        if self.harsh:
            return text_like_tokens(random, self.length, HARSH_VOCABULARY)
        return random.integers(0, VOCABULARY, self.length)

    def taps(self, fault=None):
        return self.port.run(self.tokens, fault, self.precision, self.freedoms)

    def trace(self, fault=None):
        """The path of the layer outputs of a port with this `Fault` or id, or of a correct one."""

        def write(path):
            outputs = layer_outputs(self.taps(fault), BF16 if self.bf16_dump else F32)
            tensor_files.save(outputs, path)

        parts = [f"seed{self.seed}", f"tokens{self.length}", self.precision]
        parts += [self.freedoms.sums] * (self.freedoms.sums != PLAIN.sums)
        parts += ["unrounded"] * (not self.freedoms.rounds_attention_weights)
        parts += ["harsh"] * self.harsh + ["bf16"] * self.bf16_dump
        return self.kept(f"{'-'.join(parts)}/{label(fault)}.safetensors", write)

    def first_changed_layer(self, fault):
        """None if the fault leaves these tokens' outputs as they are."""
        correct, faulty = (tensor_files.load(self.trace(each)) for each in (None, fault))
        changed = [name for name in correct if not np.array_equal(correct[name], faulty[name])]
        return min((int(name.split(".")[1]) for name in changed), default=None)

    def check(self, trace, *options):
        declared = () if self.precision == "none" else ("--profile", self.profile)
        command = ["check", "--model", self.model, trace, "--fail-fast", "--json", "-"]
        return json.loads(self.call(*command, *declared, *options, statuses=(0, 1)))


def label(fault):
    if not isinstance(fault, Fault):
        return fault or "correct"
    given = [(key, value) for key, value in vars(fault).items() if value is not None]
    return "-".join(value if key == "name" else f"{key}={value}" for key, value in given)


def is_alarm(report):
    return report["verdict"] not in ("exact", "conformant")


def ruled_out(report):
    """The catalogued faults that the report says the port does not have."""
    if report["coverage"] is None:
        return []
    hidden = {spot["fault"] for spot in report["coverage"]["not_ruled_out"]}
    return [name for name in CATALOGUED if name not in hidden]


def described(report):
    first = report["first"]
    if first is None:
        return report["verdict"]
    return f"{report['verdict']:<11}  layer {first['layer']}  {first['cause'] or 'no cause'}"


def run_faults(campaign, names=CATALOGUED, layer=None):
    totals = dict.fromkeys(("seeded", "change an output", "wrong", "right layer", "named"), 0)
    totals["missed, yet ruled out"] = 0
    for name in names:
        fault = Fault(name, layer)
        changed = campaign.first_changed_layer(fault)
        report = campaign.check(campaign.trace(fault))
        where = "nothing" if changed is None else f"layer {changed}"
        print(f"{name:<26} changes {where}  {described(report)}", flush=True)
        found = changed is not None and report["verdict"] == "wrong"
        located = found and report["first"]["layer"] == changed
        totals["seeded"] += 1
        totals["change an output"] += changed is not None
        totals["wrong"] += found
        totals["right layer"] += located
        totals["named"] += located and report["first"]["cause"] == name
        totals["missed, yet ruled out"] += name in ruled_out(report)
    print(", ".join(f"{key}: {count}" for key, count in totals.items()))

    report = campaign.check(campaign.trace())
    excluded = len(ruled_out(report))
    print(f"correct port: {described(report)}; rules out {excluded} of {len(CATALOGUED)}")
    return totals | {"correct": report["verdict"], "ruled out": excluded}


def drawn_campaign(step5, folder, seed, **choices):
    length = int(np.random.default_rng([seed, *b"length"]).integers(16, 161))
    return Campaign(step5, folder, seed, length, freedoms=Freedoms.drawn(seed), **choices)


def run_correct(campaigns):
    totals = {"runs": 0, "tokens": 0, "alarms": 0, "wrong": 0}
    for campaign in campaigns:
        report = campaign.check(campaign.trace())
        if is_alarm(report):
            print(f"seed {campaign.seed}: {described(report)}  {campaign.trace()}", flush=True)
        totals["runs"] += 1
        totals["tokens"] += campaign.length
        totals["alarms"] += is_alarm(report)
        totals["wrong"] += report["verdict"] == "wrong"
    print(", ".join(f"{key}: {count}" for key, count in totals.items()))
    return totals


def seed_range(text):
    first, _, last = text.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step5", default=Path(__file__).resolve().parents[2] / "build/step5")
    commands = parser.add_subparsers(dest="command", required=True)
    faults = commands.add_parser("faults", help="seed each catalogued fault")
    faults.add_argument("--tokens", type=int, default=100)
    faults.add_argument("--seed", type=int, default=1)
    faults.add_argument("--layer", type=int, choices=range(8), help="seed this layer alone")
    faults.add_argument("--only", nargs="+", choices=CATALOGUED, default=CATALOGUED, metavar="ID")
    correct = commands.add_parser("correct", help="count false alarms")
    correct.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    for command in (faults, correct):
        command.add_argument("--step5", default=argparse.SUPPRESS)
        command.add_argument("--precision", choices=PRECISIONS, default="none")
        command.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse traces")
        command.add_argument("--harsh", action="store_true", help="weights like trained ones")
        command.add_argument("--bf16-dump", action="store_true", help="store outputs as BF16")
    options = parser.parse_args(argv)
    if options.command == "faults" and options.tokens < 8:
        parser.error("--tokens must be at least 8: the port's indexer needs one region")
    return options


def main(argv=None):
    options = parse(argv)
    choices = {key: getattr(options, key) for key in ("precision", "harsh", "bf16_dump")}
    with tempfile.TemporaryDirectory() as scratch:
        place = (options.step5, options.keep or Path(scratch))
        if options.command == "faults":
            campaign = Campaign(*place, options.seed, options.tokens, **choices)
            return run_faults(campaign, options.only, options.layer)
        return run_correct(drawn_campaign(*place, seed, **choices) for seed in options.seeds)


if __name__ == "__main__":
    try:
        main()
    except (Step5Error, OSError) as error:
        sys.exit(str(error))
