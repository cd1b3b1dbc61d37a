"""Steps a second of LOSP and FedAvg, when a round trip takes as long as a round's training.

Steps and the link both sleep, so the result hardly depends on the machine.
"""

import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from orchestrator import Algorithm, Federation, Site, Training
from orchestrator.algorithms import LOSP, FedAvg

STEPS = 10


class Distant(Executor):
    """One worker behind a link, which takes half of `delay` each way and holds no worker."""

    def __init__(self, delay: float) -> None:
        self._delay, self._worker = delay, ThreadPoolExecutor(1)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def work() -> None:
            threading.Timer(self._delay / 2, answer.set_result, [function(*args, **kwargs)]).start()

        threading.Timer(self._delay / 2, self._worker.submit, [work]).start()
        return answer


class Sleeper(nn.Linear):
    def __init__(self, seconds: float) -> None:
        super().__init__(2, 2)
        self.seconds = seconds

    def forward(self, input: Tensor) -> Tensor:
        time.sleep(self.seconds)
        return super().forward(input)


def steps_a_second(algorithm: Algorithm, *, rounds: int, seconds: float) -> float:
    """Of one client, over all rounds. `seconds` is a round's training, and also the delay."""
    data = TensorDataset(torch.eye(2), torch.arange(2))
    sites = [Site(name, data, executor=Distant(seconds)) for name in "ab"]
    with Federation(sites) as federation, tempfile.TemporaryDirectory() as out:
        run = federation.train(
            Sleeper(seconds / STEPS),
            rounds=rounds,
            training=Training(steps=STEPS),
            algorithm=algorithm,
            evaluate_every=None,
            out=out,
        )
    return rounds * STEPS / float(sum(record["seconds"] for record in run.history))


def main() -> None:
    plain, overlapped = (steps_a_second(a, rounds=20, seconds=1) for a in (FedAvg(), LOSP()))
    row = [f"{each:.2f}" for each in (plain, overlapped, overlapped / plain)]
    print_table(["FedAvg, steps/s", "LOSP, steps/s", "ratio"], [row])


if __name__ == "__main__":
    main()
