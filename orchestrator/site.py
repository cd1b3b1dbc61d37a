"""One place that computes, as the user describes it."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint_functions.common.checks import check_count
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, as_data
from endpoint_functions.data.description import holds_samples, recipe_of
from endpoint_functions.data.named import lookup as named
from endpoint_functions.data.sources.request import Request
from endpoint_functions.train.settings import Training, overridden
from endpoint_functions.transfer.stores import describe_store
from orchestrator.endpoints import endpoint_address
from orchestrator.shipping import resolved
from orchestrator.support.brief_errors import brief_errors
from orchestrator.support.formatting import counted
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.transport.ssh.login import Login

if TYPE_CHECKING:
    from endpoint_functions.study.terms import Study

SITES_OWN_DATA = "the site's own data"
"""Stands for the source at a locked site, which only the site knows."""


class Site:
    """One place that computes: an endpoint, an SSH login, an executor, or else this machine.

    Args:
        name: What the site is called in a run's tables and messages.
        data: One client's data: a data set's name, a path at the site, a `Data`, or a function of
            no arguments that returns a `Dataset` or `(train, test)`. A list holds one for each
            client, and they are named `site/0`, `site/1` and so on. A `Dataset` object is refused
            for another machine, because data never travels.
        endpoint: A Globus Compute endpoint's id, its address, or its registered name here.
        ssh: Any destination that `ssh` takes without a prompt, such as `"me@lab"`.
        python: With `ssh`, the command that starts Python there, such as `"venv/bin/python"` or
            `"srun --gpus 1 python"`. By default it is `"python3"`.
        executor: Any `concurrent.futures.Executor`, such as Parsl's. It stays yours to shut down.
        identity: The name of saved client credentials, to submit with in place of your login.
        device: A torch device. By default the site chooses.
        workers: How many workers share the site's clients. Local sites share one worker a core,
            up to 16, or use one for each GPU. Any other site has 1 by default.
        workspace: A folder that all the site's workers share. By default it is the registered one,
            or else `~/.fedspan/workspace`.
        store: A shared folder, a URL or a ProxyStore connector, which takes large models around the
            service.
        training: A dict of `Training` fields to override at this site, or a whole `Training`.
        endpoint_config: The variables of the template of a facility's endpoint.
        role: `"train"`, or `"test"` for a site that only evaluates, outside the totals.
    """

    @brief_errors
    def __init__(
        self,
        name: str,
        data: Any,
        *,
        endpoint: str | None = None,
        ssh: str | None = None,
        python: str | os.PathLike[str] | None = None,
        executor: Executor | None = None,
        identity: str | None = None,
        device: str | None = None,
        workers: int | None = None,
        workspace: str | os.PathLike[str] | None = None,
        store: Any = None,
        training: Mapping[str, Any] | Training | None = None,
        endpoint_config: Mapping[str, Any] | None = None,
        role: str = "train",
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise FedspanError(f"a site's name must be one line of text, not {name!r}")
        self.name, self.data, self.role = name, data, role
        self.endpoint = None if endpoint is None else str(endpoint)
        self.executor, self.identity, self.endpoint_config = executor, identity, endpoint_config
        self.ssh = ssh
        self.python = os.fspath(python) if isinstance(python, os.PathLike) else python
        self.device = None if device is None else str(device)
        self._study: Study | None = None
        self.workers, self.store, self.training = workers, store, training
        self.workspace = None if workspace is None else os.fspath(workspace)
        try:
            sources = data if isinstance(data, list) else [data]
            self._clients: list[Data] = [as_data(resolved(each)) for each in sources]
            self._address = None if self.endpoint is None else endpoint_address(self.endpoint)
            command = "python3" if self.python is None else self.python
            self._login = None if ssh is None else Login(ssh, command)
            self._store = None if store is None else describe_store(store)
            self._check()
        except FedspanError as error:
            raise FedspanError(f"site {name!r}: {error}") from None

    def _check(self) -> None:
        if self.role not in ("train", "test"):
            raise FedspanError(f"role is 'train' or 'test', not {self.role!r}")
        if not self._clients:
            raise FedspanError("its list of data is empty. Give one entry for each client")
        ways = {"an endpoint": self.endpoint, "ssh": self.ssh, "an executor": self.executor}
        if len(given := [way for way, value in ways.items() if value is not None]) > 1:
            raise FedspanError(f"it has both {given[0]} and {given[1]}. Give only one")
        if self.python is not None and self.ssh is None:
            raise FedspanError("python is the command on another machine. Add ssh=...")
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise FedspanError("executor must be a concurrent.futures.Executor")
        if not self.endpoint and (self.identity or self.endpoint_config):
            raise FedspanError("identity and endpoint_config need an endpoint. Add endpoint=...")
        if (self.endpoint or self.ssh) and any(holds_samples(each) for each in self._clients):
            raise FedspanError(
                f"a Dataset object would carry its samples to {self.ssh or 'the endpoint'}, and "
                "data never travels. Give a path on the site, or a function that loads the data "
                "there"
            )
        if self._address and self._address.public_key and (self.workspace or self.endpoint_config):
            raise FedspanError(
                "it is locked, and decides its own setup. Leave out workspace and endpoint_config"
            )
        if self.workers is not None:
            self.workers = check_count("workers", self.workers)
        overridden(Training(), self.training)

    def _repr_html_(self) -> str:
        from orchestrator.views.pages import sites_card

        return sites_card([spec_of(self)])

    def __repr__(self) -> str:
        clients = counted(len(self._clients), "client")
        return f"<Site {self.name!r}: {clients} on {spec_of(self).place}>"


def join_study(site: Site, study: "Study") -> None:
    site._study = study


def spec_of(site: Site) -> SiteSpec:
    return SiteSpec(
        name=site.name,
        clients=site._clients,
        numbers_clients=isinstance(site.data, list),
        endpoint=site.endpoint,
        endpoint_id=site._address.id if site._address else None,
        public_key=site._address.public_key if site._address else None,
        study=site._study,
        study_code=site._study.code if site._study else None,
        identity=site.identity,
        endpoint_config=site.endpoint_config,
        executor=site.executor,
        login=site._login,
        device=site.device,
        workers=site.workers,
        workspace=site.workspace,
        store=site._store,
        training=site.training,
        role=site.role,
    )


def check_apart_from(site: SiteSpec, out: Path) -> None:
    """Refuse a run folder inside a local site's data, where its files would pass for samples."""
    if not site.is_local:
        return
    for recipe in dict.fromkeys(map(recipe_of, site.clients)):
        if isinstance(recipe.source, str) and not named.knows(recipe.source):
            path = Request(recipe.source, recipe.root).path
            if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
                raise FedspanError(
                    f"the run folder {out} lies in the data of site {site.name!r}, and would "
                    "spoil it. Choose another with out="
                )
