"""Errors at a private locked site, where a request could be made to fail on one patient alone.

A patient on whom the model fails therefore adds nothing, and only the site's log says so. What
would fail on all of them fails first on a blank sample, before any budget is spent.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from endpoint_functions.common.device import raise_if_task_is_over, to_device
from endpoint_functions.data import Samples
from endpoint_functions.objectives import Objective

Notice = Callable[[str], None]


@contextmanager
def skipping_failure(notice: Notice | None, device: torch.device) -> Iterator[None]:
    """Without `notice`, an error is raised as usual."""
    try:
        yield
    except Exception as error:
        if notice is None:
            raise
        raise_if_task_is_over(error, device)
        notice(f"a sample was left out, as it failed with {error!r:.300}")


def blank_batch(samples: Samples, objective: Objective, device: torch.device) -> Any:
    """A batch of one sample that is all zeros, or None where that may be no valid sample."""
    schema = objective.schema
    if schema.get("given") or schema.get("target") in ("boxes", "transcripts"):
        return None
    with suppress(Exception):
        first = to_device(samples.take(torch.arange(1)), device)
        return pytree.tree_map_only(Tensor, torch.zeros_like, first)
    return None
