"""What an objective can learn from, and say to, the evaluation that is calling it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from endpoint_functions.objectives.batches import batch_size, scores

_SQUASHES = {
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
    "softmax": "softmax",
}


@dataclass(frozen=True)
class Measuring:
    """One batch's place in an evaluation. `measure` sets it around each call of the objective."""

    rows: int
    """How many samples were asked for, which a batch of graphs, say, does not show."""
    first: bool
    notice: Callable[[str], None]


_current: ContextVar[Measuring | None] = ContextVar("measuring", default=None)


@contextmanager
def measuring(batch: Measuring) -> Iterator[None]:
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)


def samples_in(batch: Any) -> int:
    current = _current.get()
    return current.rows if current else batch_size(batch)


def is_first_batch() -> bool:
    """Whether this is the time for a check that is too costly for every batch."""
    current = _current.get()
    return bool(current and current.first)


def give_notice(text: str) -> None:
    if current := _current.get():
        current.notice(text)


class _LastSquash(TorchFunctionMode):
    name = ""
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name := _SQUASHES.get(getattr(func, "__name__", "")):
            self.name, self.result = name, result
        return result


def notice_probabilities(model: nn.Module, batch: Any, output: Tensor) -> None:
    """Logits may lie between 0 and 1 by chance, so then the model is watched as it runs again."""
    if not is_first_batch() or output.is_meta or output.min() < 0 or output.max() > 1:
        return
    with _LastSquash() as last:
        output, _ = scores(model, batch)
    if last.result is not None and torch.equal(last.result.flatten(), output.flatten()):
        other = ", or pass objective=nn.BCELoss()" if last.name == "sigmoid" else ""
        give_notice(
            f"the model ends in a {last.name}, but the objective takes logits and applies that "
            f"itself, so it learns badly and its metrics mislead. Remove the {last.name}{other}"
        )
