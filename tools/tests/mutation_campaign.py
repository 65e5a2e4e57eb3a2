"""Measures `check --require approximate` on faults that no catalogue lists."""

import argparse
import collections
import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensor_files
from gap_campaign import seed_range
from harsh_weights import make_harsh, text_like_tokens
from numpy_mutants import MutantPort, Mutation, Mutator
from numpy_port import F32

VOCABULARY = 512
TOKENS = 64
MUTANTS_OF_A_MODEL = 50

# What a fault must move, relative to its size, to count.
LEAST_MOVE = {"all taps": 0.02, "layer outputs": 0.05}


@dataclass
class Outcome:
    seed: int
    mutation: Mutation
    trace: str  # a key of LEAST_MOVE
    moved: float
    report: dict
    moved_without_flips: float = 0

    def counts(self):
        return not self.moved < LEAST_MOVE[self.trace]

    def passes(self):
        return self.report["verdict"] != "wrong"

    def causes(self):
        return sorted({each["cause"] for each in self.report["findings"] if each["cause"]})

    def __str__(self):
        first = self.report["first"] or {"tap": "", "measured": []}
        measured = [f"{m['name']} {m['index']} {m['found']:.4g}" for m in first["measured"]]
        return (
            f"{self.seed} {self.trace}, layer {self.mutation.layer}: {self.mutation.text}; "
            f"moves {self.moved:.1%} ({self.moved_without_flips:.1%} without flips) "
            f"-> {self.report['verdict']} {first['tap']} " + ", ".join(self.causes() + measured)
        )


def relative_change(correct, mutant):
    """For a choice, the share of its members that are new."""
    if correct.dtype.kind != "i":
        return np.linalg.norm(mutant - correct) / np.linalg.norm(correct)
    new = (mutant[..., None] != correct[..., None, :]).all(-1)
    return new.sum() / (correct >= 0).sum()


def first_move(correct, mutant):
    moves = (relative_change(correct[name], mutant[name]) for name in correct)
    return next((moved for moved in moves if moved != 0), 0)


def rows_without_flips(correct, mutant):
    """The first, and those in which both runs choose the same experts and regions."""
    same = np.ones(TOKENS, bool)
    for name in [name for name in correct if name.endswith("_ids")]:
        ours, theirs = (np.sort(each[name]).reshape(TOKENS, -1) for each in (correct, mutant))
        same[1:] &= (ours == theirs).all(1)[1:]
    return same


def input_name(layer):
    return f"layers.{layer - 1}.out" if layer else "embed"


def layer_traces(taps, layer):
    """The tensors of each kind of trace."""
    ends = input_name(layer), f"layers.{layer}.out"
    outputs = {name: taps[name].astype(F32) for name in ends} | {"tokens": taps["tokens"]}
    return {"all taps": taps, "layer outputs": outputs}


def report_of(step5, model, trace, layer):
    command = [step5, "check", "--model", model, trace, "--require", "approximate"]
    command += ["--layers", str(layer), "--threads", "1", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), f"{trace}: {done.stderr}"
    return json.loads(done.stdout)


class Mutants:
    """Those of one model and prompt."""

    def __init__(self, step5, folder, seed, harsh=False):
        self.step5, self.folder = step5, folder
        self.model = folder / f"{'harsh' if harsh else 'model'}-{seed}"
        if not self.model.exists():
            options = "--seed", str(seed), "--set", f"vocab_size={VOCABULARY}", "--out", self.model
            subprocess.run([step5, "synth", "mini", *options], check=True, capture_output=True)
            if harsh:
                make_harsh(self.model, seed)
        self.port = MutantPort(self.model)
        random = np.random.default_rng([seed, *b"tokens"])
        self.tokens = random.integers(0, VOCABULARY, TOKENS)
        if harsh:
            self.tokens = text_like_tokens(random, TOKENS, VOCABULARY)
        self.correct = self.port.run(self.tokens)

    def input_of(self, layer):
        return self.correct[input_name(layer)]

    def traces(self, seed):
        """For each kind of trace, its file and the outcome without a report."""
        mutation = Mutator(self.port.config, TOKENS, seed).mutation()
        layer, residual = mutation.layer, self.input_of(mutation.layer)
        correct, taps = (
            self.port.run_mutant(self.tokens, layer, residual, each) for each in (None, mutation)
        )
        updates = [each[f"layers.{layer}.out"] - residual for each in (correct, taps)]
        same = rows_without_flips(correct, taps)
        moved = {
            "all taps": [first_move(correct, taps)] * 2,
            "layer outputs": [relative_change(*(x[rows] for x in updates)) for rows in (..., same)],
        }
        for trace, tensors in layer_traces(taps, layer).items():
            path = self.folder / f"{seed}-{trace.split()[0]}.safetensors"
            tensor_files.save(tensors, path)
            yield path, Outcome(seed, mutation, trace, moved[trace][0], {}, moved[trace][1])

    def judged(self, path, outcome):
        outcome.report = report_of(self.step5, self.model, path, outcome.mutation.layer)
        return outcome


def outcomes(step5, folder, seeds, traces=tuple(LEAST_MOVE)):
    by_model = collections.defaultdict(list)
    for seed in seeds:
        by_model[seed // MUTANTS_OF_A_MODEL].append(seed)
    for model, its_seeds in by_model.items():
        mutants = Mutants(step5, folder, model)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cases = (case for seed in its_seeds for case in mutants.traces(seed))
            runs = [pool.submit(mutants.judged, *case) for case in cases if case[1].trace in traces]
            yield from (run.result() for run in runs)


def print_table(results):
    columns = "seeded", "large enough", "of those passed", "of those measured", "given a cause"
    print("trace", "family", *columns, sep=" | ")
    for trace in LEAST_MOVE:
        for family in [*sorted({each.mutation.family for each in results}), None]:
            some = [r for r in results if r.trace == trace and family in (None, r.mutation.family)]
            large = [each for each in some if each.counts()]
            passed = sum(each.passes() for each in large)
            measured = sum(not e.passes() and bool(e.report["first"]["measured"]) for e in large)
            caused = sum(bool(each.causes()) for each in some)
            print(
                trace, family or "all", len(some), len(large), passed, measured, caused, sep=" | "
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step5", default=Path(__file__).resolve().parents[2] / "build/step5")
    parser.add_argument("--seeds", type=seed_range, required=True, nargs="+", metavar="A-B")
    parser.add_argument("--traces", nargs="+", choices=LEAST_MOVE, default=tuple(LEAST_MOVE))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models and traces")
    parser.add_argument("--verbose", action="store_true", help="list every fault, not only misses")
    options = parser.parse_args()
    seeds = [seed for each in options.seeds for seed in each]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for outcome in outcomes(options.step5, folder, seeds, options.traces):
            results.append(outcome)
            is_miss = (outcome.counts() and outcome.passes()) or outcome.causes()
            if is_miss or options.verbose:
                print("MISS" if is_miss else "    ", outcome, flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
