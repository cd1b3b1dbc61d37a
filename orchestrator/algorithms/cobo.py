"""CoBo (Hashemi et al., 2024), with its two updates made once a round."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.checks import check_count, check_number
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.learners.cobo import CollaboratingLearner
from endpoint_functions.learners.parts import widened
from endpoint_functions.wire.mean import Update, is_fractional
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Groups, Round, Setup
from orchestrator.algorithms.checks import need_barrier, need_fixed_data
from orchestrator.algorithms.per_client import PerClientRule, blocks

MOST_CLIENTS = 1000
PAIRS_FOR_EACH_CLIENT = 4
WEIGHTS_NOTED_A_ROUND = 10_000
_SIMILARITIES = ("cosine", "product")


class CoBo(PerClientRule):
    """Each client has its own model, and a matrix W, all ones at first, says who learns from whom.

    After local training, both clients of each of `pairs` pairs take a gradient, over at most
    `batches` batches, at the midpoint of their models. Their w_ij moves by `gamma` times the
    `similarity` of the two, within [0, 1]. Then x_i moves by -`rho` * sum_j w_ij (x_i - x_j).
    A `graph`, "ring" or a matrix, is a fixed W instead.
    """

    has_global_model = False

    def __init__(
        self,
        rho: float = 0.1,
        gamma: float = 0.2,
        *,
        similarity: str = "cosine",
        pairs: int | None = None,
        batches: int = 10,
        graph: Any = None,
    ) -> None:
        if similarity not in _SIMILARITIES:
            raise FedspanError(f"similarity is 'cosine' or 'product', not {similarity!r}")
        self.rho, self.gamma = check_number("rho", rho), check_number("gamma", gamma)
        self.similarity, self.batches = similarity, check_count("batches", batches)
        self.pairs = None if pairs is None else check_count("pairs", pairs)
        self.graph = None if graph is None else as_graph(graph)
        self.learner = CollaboratingLearner(self.batches)

    def check(self, setup: Setup) -> None:
        need_barrier(self, setup, "it has no global model to measure a late update against")
        if self.graph is None:
            need_fixed_data(self, setup)
        if setup.clients > MOST_CLIENTS:
            raise FedspanError(
                f"CoBo weighs every pair of clients, and takes at most {MOST_CLIENTS:,}. "
                "Use Ditto or KeepLocal for more"
            )
        if isinstance(self.graph, Tensor) and len(self.graph) != setup.clients:
            raise FedspanError(
                f"graph has {len(self.graph)} rows, but there are {setup.clients} clients. "
                "Give it one for each, in the order of the sites"
            )

    def send(self, round: Round, client: int) -> Groups:
        own = f"client {client}"
        return {"model": round.state[own]} if own in round.state else {}

    def combine(self, round: Round, updates: Sequence[Update]) -> Tensors:
        models = {update.clients[0]: update.tensors["model"] for update in updates}
        if self.graph is None:
            weights = self._learn(round, models)
        else:
            weights = self.graph if isinstance(self.graph, Tensor) else ring(round.clients)
        among = weights[list(models)][:, list(models)]
        for client, model in zip(models, pulled([*models.values()], among, self.rho), strict=True):
            round.state[f"client {client}"] = round.keep(model)
        every = math.ceil(weights.numel() / WEIGHTS_NOTED_A_ROUND)
        if round.number % every == 0 or round.last:
            round.notes["collaboration"] = weights.round(decimals=4).tolist()
        return round.model

    def _learn(self, round: Round, models: Mapping[int, Tensors]) -> Tensor:
        ones = torch.ones(round.clients, round.clients, dtype=torch.float64)
        weights = round.state.setdefault("collaboration", {"weights": ones})["weights"]
        pairs = list(itertools.combinations(sorted(models), 2))
        count = min(len(pairs), self.pairs or PAIRS_FOR_EACH_CLIENT * len(models))
        pairs = sorted(random.Random(round.seed).sample(pairs, count))
        requests: list[tuple[int, Groups]] = []
        for i, j in pairs:
            midpoint = {name: toward(models[i], name, [(models[j], 0.5)]) for name in models[i]}
            groups = {"model": round.keep(midpoint)}
            requests += [(i, groups), (j, groups)]
        answers = round.ask("probe", requests, {"gradient": "parameters"})
        for (i, j), one, other in zip(pairs, answers[::2], answers[1::2], strict=True):
            if one and other:
                agreement = self._agreement(one.tensors["gradient"], other.tensors["gradient"])
                weights[i, j] = weights[j, i] = (weights[i, j] + self.gamma * agreement).clamp(0, 1)
        return weights

    def _agreement(self, one: Tensors, other: Tensors) -> float:
        products = torch.zeros(2, 2, dtype=torch.float64)
        for name in one:
            for block in map(Tensor.double, blocks([one, other], name)):
                products += block @ block.T
        if self.similarity == "cosine":
            products = products / products.diagonal().sqrt().prod()
        return float(products[0, 1].nan_to_num())  # a gradient of zero says nothing


def as_graph(graph: Any) -> str | Tensor:
    if isinstance(graph, str) and graph == "ring":
        return graph
    refusal = FedspanError(
        "graph is 'ring', or a symmetric matrix of weights from 0 to 1 with a row for each client"
    )
    try:
        matrix = torch.as_tensor(graph, dtype=torch.float64, device="cpu").clone()
    except (TypeError, ValueError, RuntimeError):
        raise refusal from None
    if matrix.ndim != 2 or not matrix.equal(matrix.T.clamp(0, 1)):
        raise refusal
    return matrix


def ring(size: int) -> Tensor:
    own = torch.eye(size, dtype=torch.float64)
    return (own + own.roll(1, 0) + own.roll(-1, 0)).clamp(max=1)


def pulled(models: Sequence[Tensors], weights: Tensor, rho: float) -> Iterator[Tensors]:
    """Each x_i - rho * sum_j w_ij (x_i - x_j), one at a time.

    Where rho times a client's total weight passes 1, it would be thrown past its neighbours and
    diverge, so rho is lowered for that client's links until the result is an average.
    """
    weights = weights.clone().fill_diagonal_(0)
    degrees = weights.sum(1)
    shares = weights * (1 / torch.maximum(degrees[:, None], degrees)).clamp(max=rho)
    for model, row in zip(models, shares.tolist(), strict=True):
        neighbours = [(other, share) for other, share in zip(models, row, strict=True) if share]
        yield {name: toward(model, name, neighbours) for name in model}


def toward(model: Tensors, name: str, others: Sequence[tuple[Tensors, float]]) -> Tensor:
    """One tensor, moved a share of the way to each other model's. Counters stay as they are."""
    own = model[name]
    if not is_fractional(own.dtype):
        return own
    start = widened(own)
    result = start.clone()
    for other, share in others:
        result.add_(widened(other[name]) - start, alpha=share)
    return result.to(own.dtype)
