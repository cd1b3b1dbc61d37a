import argparse
import importlib
import tempfile
from pathlib import Path

ROUNDS = {"codecs": 30, "resnet": 11, "lora": 5, "large": 2}

parser = argparse.ArgumentParser(description="Measure what crosses to and from the sites.")
parser.add_argument("name", choices=ROUNDS)
parser.add_argument("--rounds", type=int)
arguments = parser.parse_args()

benchmark = importlib.import_module(f"benchmarks.traffic.{arguments.name}")
benchmark.prepare()
with tempfile.TemporaryDirectory(prefix="fedspan-traffic-") as scratch:
    benchmark.measure(Path(scratch), arguments.rounds or ROUNDS[arguments.name])
