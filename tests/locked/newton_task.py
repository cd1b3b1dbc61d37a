"""A Newton step of a logistic regression: all that a new statistic needs at a site."""

import numpy as np
import torch

from endpoint_functions.data.loading import opened
from endpoint_functions.entries.sums import Sums, Tables
from endpoint_functions.site.kind import Kind, every_study
from endpoint_functions.study.terms import Closed


class Arguments(Closed, frozen=True):
    weights: list[float]


def newton(worker, share):
    raw = opened(worker.site.clients[0], worker.site.objective).train
    rows = np.arange(len(raw))
    inputs = torch.from_numpy(np.c_[raw.inputs.read(rows).numbers, np.ones(len(rows))])
    labels = torch.tensor([int(raw.labels.names[code]) for code in raw.labels.codes])
    chances = (inputs @ inputs.new_tensor(worker.task.arguments["weights"])).sigmoid()
    worker.reply.entries["step"] = {
        "gradient": (labels - chances) @ inputs,
        "hessian": inputs.T * chances * (1 - chances) @ inputs,
    }
    worker.reply.entries["cases"] = {
        "by label": labels.bincount(),
        "over 110": (inputs[:, 0] > 110).sum(),
    }


KINDS = [
    Kind(
        name="newton",
        run=newton,
        arguments=Arguments,
        occasion="For a regression",
        entries={"step": Sums("a gradient and a Hessian"), "cases": Tables("counts of cases")},
        in_secure_sum=True,
        in_study=every_study,
    )
]
