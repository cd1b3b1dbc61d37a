"""The time to an event, by Cox's proportional hazards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import Counts, Metrics, mean_loss, totals
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.denominators import mean_of, weighted
from endpoint_functions.objectives.whole_client import AllAtOnce


class Survival(AllAtOnce):
    """The model's one output is a log hazard ratio, and a target is (time, event).

    Samples are compared only within a client, whose times never leave it. In training they are
    compared within a step.
    """

    target = "survival"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return _partial_likelihood(*_risks(model, batch))

    def measure(self, model: nn.Module, batch: Any) -> Counts:
        risks, times, events = _risks(model, batch)
        loss = _partial_likelihood(risks, times, events)
        concordant, comparable = _concordance(risks.detach(), times, events)
        pairs = torch.tensor([concordant, comparable], dtype=torch.float64)
        return totals(loss, len(risks)) | weighted(loss, events.sum()) | {"pairs": pairs}

    def metrics(self, counts: Mapping[str, Any]) -> Metrics:
        concordant, comparable = counts["pairs"].tolist()
        c_index = {"c_index": concordant / comparable} if comparable else {}
        return {"loss": mean_loss(counts)} | c_index


def _risks(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    output, targets = scores(model, batch)
    if targets.shape[1:] != (2,) or output.numel() != len(targets):
        raise FedspanError(
            f"survival needs one output and a target (time, event) for each sample, but the "
            f"output has the shape {tuple(output.shape)}, and the targets {tuple(targets.shape)}. "
            "For a table, name the columns with Data(time=..., event=...)."
        )
    times, events = targets.unbind(1)
    if not targets.is_meta and (times.isnan() | ((events != 0) & (events != 1))).any():
        raise FedspanError(
            "a survival target is (time, event), in that order: a number, and then 1 for an event "
            "or 0 for a censored sample."
        )
    return output.flatten().float(), times, events == 1


def _partial_likelihood(risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """Its negative logarithm for each event. Ties are Breslow's: all of them are still at risk."""
    latest_first, order = (-times.float()).sort(stable=True)
    last_tied = torch.searchsorted(latest_first, latest_first, right=True) - 1
    at_risk = risks[order].logcumsumexp(0)[last_tied]
    return mean_of(((at_risk - risks[order]) * events[order]).sum(), events.sum())


def _concordance(risks: Tensor, times: Tensor, events: Tensor) -> tuple[float, int]:
    """Harrell's concordant pairs, with tied risks as halves, and the comparable pairs.

    An event is comparable with whoever lasted longer, or was censored at the same time. Each pair
    is counted at the highest bit in which the two places in that order differ, so it takes a sort
    for each bit and not a look at each pair.
    """
    risk, time = (t.cpu().unique(return_inverse=True)[1].numpy() for t in (risks, times))
    happened = events.cpu().numpy()
    place = 2 * time + ~happened
    concordant, comparable = 0.0, 0
    for bit in range(int(place.max()).bit_length()):
        later, block = (place >> bit) % 2 == 1, (place >> (bit + 1)) * len(risk)
        others, earlier = np.sort((block + risk)[later]), happened & ~later
        start, own = block[earlier], (block + risk)[earlier]
        first = others.searchsorted(start)
        below = (others.searchsorted(own) + others.searchsorted(own, side="right")) / 2 - first
        concordant += float(below.sum())
        comparable += int((others.searchsorted(start + len(risk)) - first).sum())
    return concordant, comparable
