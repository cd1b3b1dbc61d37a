"""What a large model costs beside its steps: a round's time, and each process's memory."""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from orchestrator import Data, Federation, Model, Site, Training
from orchestrator.algorithms import DiLoCo

WIDTH, LAYERS = 2048, 30
MODEL_BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = Training(optimizer="adamw", lr=1e-3, keep_optimizer=True, steps=1)


def network() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def samples() -> TensorDataset:
    draws = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(8, WIDTH, generator=draws), torch.arange(8))


def set_gradients(model: nn.Module, batches: Any, optimizer: Any) -> None:
    """A step without the arithmetic, which a GPU would make short."""
    for parameter in (own for own in model.parameters() if own.requires_grad):
        parameter.grad = parameter.detach().clone()
    optimizer.step()


def save_and_sync(folder: str) -> float:
    weights, seconds = network().state_dict(), []
    for number in range(3):
        started = time.perf_counter()
        with Path(folder, f"{number}.pt").open("wb") as file:
            torch.save(weights, file)
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - started)
        Path(file.name).unlink()
    return statistics.median(seconds)


def own_memory(process: psutil.Process) -> int:
    """Without mapped files, which the system takes back when it needs to."""
    memory = process.memory_info()
    return memory.rss - memory.shared


@contextmanager
def peaks() -> Iterator[dict[int, int]]:
    """The most memory that this process and each below it has had, by its id."""
    found: dict[int, int] = {}
    done, root = threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.1):
            for process in (root, *root.children(recursive=True)):
                try:
                    found[process.pid] = max(found.get(process.pid, 0), own_memory(process))
                except psutil.NoSuchProcess:
                    continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def rounds(options: argparse.Namespace) -> None:
    training = replace(ADAMW, loop=set_gradients, optimizer_options={"fused": True})
    idle = own_memory(psutil.Process())
    with tempfile.TemporaryDirectory() as out:
        sites = [Site(name, samples, workers=1, workspace=out) for name in "ab"]
        with peaks() as most, Federation(sites) as federation:
            run = federation.train(
                network,
                algorithm=DiLoCo(),
                training=training,
                compression=options.compression,
                rounds=options.rounds,
                evaluate_every=0,
                out=Path(out, "run"),
            )
        seconds = statistics.median(record["seconds"] for record in list(run.history)[1:])
        unit = save_and_sync(out)
    models = (most[os.getpid()] - idle) / MODEL_BYTES
    print_table(
        ["seconds a round", "to save and sync", "ratio", "the orchestrator's memory, in models"],
        [[f"{seconds:.2f}", f"{unit:.2f}", f"{seconds / unit:.1f}", f"{models:.1f}"]],
    )


def workers_memory(model: Any, training: Training) -> int:
    """Of the largest process below this one, in two rounds."""
    with (
        tempfile.TemporaryDirectory() as out,
        peaks() as most,
        Federation([Site("a", samples, workers=1, workspace=out)]) as federation,
    ):
        federation.train(model, training=training, rounds=2, evaluate_every=0, out=f"{out}/run")
    return max(size for process, size in most.items() if process != os.getpid())


def shards(options: argparse.Namespace) -> None:
    idle = workers_memory(partial(nn.Linear, WIDTH, 8), ADAMW)
    whole = workers_memory(network, ADAMW) - idle
    part = workers_memory(network, replace(ADAMW, shard=True, processes=4)) - idle
    print_table(
        ["idle, MB", "one process, above that", "the largest of four", "ratio"],
        [[idle // 10**6, whole // 10**6, part // 10**6, f"{part / whole:.2f}"]],
    )


def adapter(options: argparse.Namespace) -> None:
    """LoRA on SmolLM2 in four bits."""
    import peft
    import transformers

    model = Model(SMOL, pretrained=True, lora=8, quantize="nf4", dtype=options.dtype)
    training = Training(optimizer="adamw", lr=2e-3, steps=6, batch_size=4, generate=10)
    with tempfile.TemporaryDirectory() as out:
        site = Site("a", _codes(out), workers=1, workspace=out)
        with Federation([site]) as federation:
            run = federation.train(
                model, objective="causal_lm", training=training, rounds=3, out=Path(out, "run")
            )
        packing = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=run.model.dtype
        )
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(
            run.export(Path(out, "export")), dtype=run.model.dtype, quantization_config=packing
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        asked = tokenizer("Code for 77?", return_tensors="pt")
        for label, each in (("run.model", run.model), ("peft", loaded)):
            print(label, repr(tokenizer.decode(each.generate(**asked, max_new_tokens=10)[0])))
        gap = (run.model(**asked).logits - loaded(**asked).logits).detach().abs().max()
        print(f"Their logits differ by at most {float(gap):.2g}.")


def base(options: argparse.Namespace) -> None:
    """The orchestrator's peak under LoRA, for a base of one layer and then of many."""
    import transformers

    widths = {"hidden_size": 2048, "intermediate_size": 8192}
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(SMOL), []
    for layers in (1, 1, 8):  # the first run imports the libraries
        with tempfile.TemporaryDirectory() as out:
            shape = transformers.LlamaConfig(
                vocab_size=len(tokenizer), num_hidden_layers=layers, **widths
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
                size = apart.submit(_save_llama, shape, out).result()
            tokenizer.save_pretrained(out)
            site = Site("a", _codes(out), workers=1, workspace=out)
            model = Model(out, pretrained=True, lora=8, quantize="nf4")
            with peaks() as most, Federation([site]) as federation:
                federation.train(
                    model,
                    objective="causal_lm",
                    training=Training(loop=set_gradients),
                    rounds=2,
                    evaluate_every=0,
                    out=Path(out, "run"),
                )
        rows.append([size // 10**6, most[os.getpid()] // 10**6])
    print_table(["the base, MB", "the orchestrator's peak, MB"], rows[1:])


def _save_llama(config: Any, folder: str) -> int:
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.get_memory_footprint()


def _codes(folder: str) -> Data:
    rows = [{"q": f"Code for {n}?", "a": f" The code is X{n}."} for n in range(10, 42)]
    Path(folder, "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Data(Path(folder, "a.jsonl"), prompt="q", response="a", holdout=0.2)


WORK = {"round": rounds, "shards": shards, "adapter": adapter, "base": base}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--compression")
    parser.add_argument("--dtype", default="auto", help="of the adapter's base")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    WORK[options.work](options)


if __name__ == "__main__":
    main()
