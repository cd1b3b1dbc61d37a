"""What training needs from the worker that it runs in."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from endpoint_functions.data import Samples
from endpoint_functions.objectives import Objective
from endpoint_functions.privacy.accountant import Accountant
from endpoint_functions.train.limits import Limits
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Assignment, Task
from endpoint_functions.wire.tensors import Tensors


class WorkerView(Protocol):
    """One task at one worker, as training sees it. The site's `Worker` is one.

    Training reads through it, and so knows nothing of workspaces or jobs.
    """

    @property
    def task(self) -> Task:
        """Training reads its round, options and deadline."""

    @property
    def device(self) -> torch.device: ...

    @property
    def replica(self) -> Replica: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def training(self) -> Training: ...

    @property
    def learner(self) -> object:
        """Training only asks whose code it is."""

    @property
    def seed(self) -> int:
        """The run's."""

    @property
    def shared_folder(self) -> Path:
        """A private folder of this run, which every node of the site reaches."""

    @property
    def accountant(self) -> Accountant | None:
        """None unless the site is private."""

    @property
    def limits(self) -> Limits | None:
        """None unless the site is locked."""

    def unit_of(self, client: int) -> tuple[str, Tensor | None]:
        """At a private site, the unit as the ledger names it, and each training sample's group."""

    def samples(self, client: int) -> tuple[Samples, Samples]:
        """A client's training samples, and those held out."""

    def received(self) -> dict[str, Tensors]:
        """The groups sent to all the task's clients, on the device."""

    def read(self, blob: str) -> Tensors:
        """A group sent to one client, on the device."""

    def read_state(self, assignment: Assignment) -> dict[str, Tensors]: ...

    def remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time in this launch."""

    def draft(self) -> Path:
        """A place in the shared folder for a file that lasts until the task ends."""

    def timing_load(self) -> AbstractContextManager[object]:
        """The time within it counts as loading, and not as training."""

    def failing_alone(self, client: int) -> AbstractContextManager[object]:
        """An error within it is this client's, and goes no further unless it ends the task."""

    def notice(self, text: str) -> None:
        """Tell the user, through the task's reply."""

    def reopener(self) -> Callable[[str], "WorkerView"]:
        """A function that pickles, and gives another process this same view on a named device."""

    def finish(self) -> None:
        """Give back the memory that only this task needed."""
