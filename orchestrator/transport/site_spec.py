"""Where a site is, and what it holds."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from endpoint_functions.wire.messages import Json

if TYPE_CHECKING:  # they import torch, which a report does without
    from endpoint_functions.data import Data
    from endpoint_functions.study.terms import Study
    from endpoint_functions.train.settings import Training
    from orchestrator.transport.ssh.login import Login


@dataclass(frozen=True, kw_only=True, eq=False)
class SiteSpec:
    """A `Site` as the rest of fedspan reads it, with its names resolved and its data listed."""

    name: str
    clients: Sequence["Data"] = ()
    numbers_clients: bool = False
    """Whether its data was a list, so that its clients are named SITE/0, SITE/1..."""
    endpoint: str | None = None
    """As the user wrote it: an id, an address or a saved name."""
    endpoint_id: str | None = None
    public_key: str | None = None
    """Of a locked endpoint, as 64 hexadecimal digits."""
    study: "Study | None" = None
    study_code: str | None = None
    """Of the study that a locked site is asked under. Cleaning knows only this of it."""
    identity: str | None = None
    endpoint_config: Mapping[str, Any] | None = None
    executor: Executor | None = None
    login: "Login | None" = None
    device: str | None = None
    workers: int | None = None
    workspace: str | None = None
    store: Json | None = None
    training: "Mapping[str, Any] | Training | None" = None
    role: str = "train"
    """"train" or "test". Under `Pooled`, one site is the "pool" and the others only "evaluate"."""
    index: int = 0
    """Its number in the run, which names its folder in the workspace. `placed` sets it."""
    first_client: int = 0

    @property
    def trains(self) -> bool:
        return self.role in ("train", "pool")

    @property
    def shapes_schema(self) -> bool:
        """Whether its data has a say in the model's classes, columns and scaling."""
        return self.role in ("train", "evaluate")

    @property
    def client_count(self) -> int:
        return 1 if self.role == "pool" else len(self.clients)

    @property
    def is_local(self) -> bool:
        return self.endpoint_id is None and self.executor is None and self.login is None

    @property
    def place(self) -> str:
        if self.endpoint and self.public_key:
            return f"locked endpoint {self.endpoint.partition(':')[0]}"
        if self.endpoint:
            return f"endpoint {self.endpoint}"
        if self.login:
            return f"ssh {self.login.ssh}"
        return "this machine" if self.is_local else type(self.executor).__name__

    def client_name(self, index: int) -> str:
        return f"{self.name}/{index}" if self.numbers_clients else self.name
