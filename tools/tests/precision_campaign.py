"""Counts the correct ports with undeclared precisions that `check` calls `wrong`."""

import argparse
import collections
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensor_files
from gap_campaign import seed_range
from imprecise_ports import PORTS
from mutation_campaign import Mutants, layer_traces, report_of


def reports(step5, folder, seed, names=tuple(PORTS), layers=(0, 3, 6), harsh=False):
    """For each port, layer and kind of trace: those, and the report."""
    model = Mutants(step5, folder, seed, harsh)
    runs = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in names:
            port = PORTS[name](model.model)
            for layer in layers:
                taps = port.tapped(port.run_mutant(model.tokens, layer, model.input_of(layer)))
                for trace, tensors in layer_traces(taps, layer).items():
                    path = folder / f"{seed}-{name}-{layer}-{trace}.safetensors".replace(" ", "_")
                    tensor_files.save(tensors, path)
                    run = pool.submit(report_of, step5, model.model, path, layer)
                    runs.append((name, layer, trace, run))
    return [(*case, run.result()) for *case, run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step5", default=Path(__file__).resolve().parents[2] / "build/step5")
    parser.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    parser.add_argument("--only", nargs="+", choices=PORTS, default=tuple(PORTS), metavar="PORT")
    parser.add_argument("--harsh", action="store_true", help="weights like trained ones")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models and traces")
    options = parser.parse_args()
    verdicts = collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for seed in options.seeds:
            cases = reports(options.step5, folder, seed, options.only, harsh=options.harsh)
            for name, layer, trace, report in cases:
                verdicts[name, trace][report["verdict"]] += 1
                if report["verdict"] == "wrong":
                    first = report["first"]
                    print(seed, name, layer, trace, first["tap"], first["pattern"], flush=True)
    for (name, trace), counts in verdicts.items():
        print(name, trace, dict(counts), sep=" | ")


if __name__ == "__main__":
    main()
