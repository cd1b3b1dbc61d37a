"""The workload through fedspan's public interface, checkpoints and history included."""

import os

from benchmarks.speed.work import BATCH, LR, add_constant, chosen, report
from orchestrator import Data, Federation, Site, Training
from orchestrator.schedules import Sync

work = chosen()
source = Data("FashionMNIST", root=os.environ["FASHION_MNIST"]) if work.trains else Data("digits")
with Federation([Site("here", source.split(work.clients, work.split))]) as federation:
    run = federation.train(
        work.build(),
        rounds=work.rounds,
        training=Training(lr=LR, batch_size=BATCH, loop=None if work.trains else add_constant),
        schedule=Sync(work.per_round / work.clients),
        evaluate_every=None,
        on_round=lambda record: report(round=record["round"]),
    )
assert all(record["clients"] == work.per_round for record in run.history)
report(outcome=work.outcome(run.model))
