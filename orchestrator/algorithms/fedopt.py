"""Server optimizers, which treat the clients' mean change as a gradient (Reddi et al., 2021)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.checks import check_number
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Algorithm, Round
from orchestrator.algorithms.checks import check_below_one
from orchestrator.algorithms.steps import (
    Rate,
    as_rate,
    change,
    check_server_optimizer,
    descend,
    kept,
    optimize,
    pseudo_gradient,
    rate_at,
    velocity,
)


class FedOpt(Algorithm):
    """Any torch optimizer on the server: a name in `torch.optim`, or a class. It gets `options`."""

    def __init__(
        self, optimizer: str | Callable[..., Any] = "sgd", server_lr: Rate = 1.0, **options: Any
    ) -> None:
        if "lr" in options:
            raise FedspanError("FedOpt's learning rate is called server_lr")
        check_server_optimizer(optimizer, {"lr": 1.0, **options})
        self.optimizer, self.optimizer_options = optimizer, options
        self.server_lr = as_rate("server_lr", server_lr)

    def step(self, round: Round, update: Update) -> Tensors:
        mean = update.tensors["model"]
        arguments = {"lr": rate_at(self.server_lr, round.number), **self.optimizer_options}
        return optimize(round, mean, pseudo_gradient(round, mean), self.optimizer, arguments)


class FedAvgM(Algorithm):
    """Server momentum (Hsu et al., 2019): v = momentum * v + g, and w -= server_lr * v."""

    def __init__(self, server_lr: Rate = 1.0, momentum: float = 0.9) -> None:
        self.server_lr = as_rate("server_lr", server_lr)
        self.momentum = check_below_one("momentum", momentum)

    def step(self, round: Round, update: Update) -> Tensors:
        mean = update.tensors["model"]
        v = velocity(round, mean, "velocity", self.momentum)
        return descend(round, mean, v.items(), rate_at(self.server_lr, round.number))


class _Adaptive(Algorithm, ABC):
    """The paper's algorithm 2: w -= server_lr * m / (sqrt(v) + tau), from m = 0 and v = tau^2.

    As there, no bias is corrected. `FedOpt("adam")` is torch's Adam, which does correct it.
    """

    def __init__(self, server_lr: Rate, beta1: float, tau: float) -> None:
        self.server_lr = as_rate("server_lr", server_lr)
        self.beta1 = check_below_one("beta1", beta1)
        self.tau = check_number("tau", tau, positive=True)

    @abstractmethod
    def _second_moment(self, v: Tensor, square: Tensor) -> Tensor: ...

    def step(self, round: Round, update: Update) -> Tensors:
        mean = update.tensors["model"]
        old_m, old_v = round.state.get("m", {}), round.state.get("v", {})

        def first(name: str) -> Tensor:
            return self.beta1 * old_m.get(name, 0) + (1 - self.beta1) * change(round, mean, name)

        def second(name: str) -> Tensor:
            square = change(round, mean, name).abs().square()
            before = old_v[name].real if name in old_v else torch.full_like(square, self.tau**2)
            return self._second_moment(before, square)

        m = round.state["m"] = kept(round, first, mean)
        v = round.state["v"] = kept(round, second, mean)
        direction = ((name, m[name] / (v[name].sqrt() + self.tau)) for name in m)
        return descend(round, mean, direction, rate_at(self.server_lr, round.number))


class FedAdagrad(_Adaptive):
    """v += g^2."""

    def __init__(self, server_lr: Rate = 0.01, beta1: float = 0.0, tau: float = 1e-3) -> None:
        super().__init__(server_lr, beta1, tau)

    def _second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v + square


class FedAdam(_Adaptive):
    """v = beta2 * v + (1 - beta2) * g^2."""

    def __init__(
        self, server_lr: Rate = 0.01, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3
    ) -> None:
        super().__init__(server_lr, beta1, tau)
        self.beta2 = check_below_one("beta2", beta2)

    def _second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """v -= (1 - beta2) * g^2 * sign(v - g^2)."""

    def _second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sign()
