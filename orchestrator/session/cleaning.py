"""Freeing what one run left at its sites, from what its folder says of them."""

import platform
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from endpoint_functions.bootstrap import workspace_path
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.locks import LockBusyError
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Count, Json, Task, parse
from endpoint_functions.wire.replies import ReplyModel
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.placement import stored_sites
from orchestrator.session.session import OFFLINE_SECONDS, Session
from orchestrator.storage.blobs import BlobStore
from orchestrator.storage.copies import original_of
from orchestrator.storage.files import BLOBS, read_checkpoint, read_info
from orchestrator.storage.liveness import folder_lock
from orchestrator.transport.channel import Channel
from orchestrator.transport.connecting import open_channel
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.transport.ssh.login import LOGINS


class _Cleared(ReplyModel, frozen=True):
    freed: Count


class _NoChannel:
    """Stands for a channel that could not be opened, so that the other sites are still cleaned."""

    def __init__(self, reason: FedspanError) -> None:
        self._reason = reason

    def call(self, request: Json) -> Future[Any]:
        raise self._reason

    def close(self) -> None:
        pass


def has_client_state(folder: Path) -> bool:
    return bool(read_checkpoint(folder).get("pointers"))


def clean_sites(folder: Path, timeout: float) -> Iterator[tuple[str, int | FedspanError]]:
    """Each site's name as it answers, with the bytes freed or with why none could be."""
    info = read_info(folder)
    if original := original_of(folder, info):
        raise FedspanError(
            f"{folder} is a copy of {original}, which owns the files at the sites. Clean that one"
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(folder_lock(folder, timeout=0))
        except LockBusyError:
            raise FedspanError(f"a run is writing to {folder}. Stop it first") from None
        except OSError as error:
            raise FedspanError(
                f"{folder} cannot be locked ({error.strerror}). Let its owner clean the run"
            ) from error
        sites = [
            _reconnect(facts, f"{info['id']}-{facts['index']}", stack)
            for facts in stored_sites(info)
        ]
        if not sites:
            return
        store = BlobStore(folder / BLOBS)
        session = Session(sites, run=info["id"], folder=folder, store=store, training=Training())
        stack.callback(session.close)
        task = Task(kind="clear", arguments={"keep_states": []}, deadline=timeout)
        sent = [session.send(site, task, offline_seconds=OFFLINE_SECONDS) for site in session.sites]
        for exchange in session.as_ended(sent):
            yield exchange.site.name, _freed(exchange)


def _reconnect(facts: Json, run: str, stack: ExitStack) -> tuple[SiteSpec, Channel]:
    """A site without an endpoint or a login is cleaned by this process, if that can reach it."""
    spec = SiteSpec(
        name=facts["name"],
        index=facts["index"],
        endpoint_id=facts["endpoint"],
        public_key=facts.get("public_key"),
        study_code=facts.get("study"),
        identity=facts.get("identity"),
        endpoint_config=facts.get("endpoint_config"),
        executor=None if facts["endpoint"] else ThreadPoolExecutor(1),
        workspace=facts["workspace"],
        store=facts.get("store"),
    )
    try:
        if facts.get("login") in LOGINS.names():
            spec = replace(spec, login=LOGINS.read(facts["login"]), executor=None)
        elif not spec.endpoint_id:
            _check_in_reach(facts, run)
        return spec, stack.enter_context(closing(open_channel(spec, pool_size=0)))
    except FedspanError as error:
        return SiteSpec(
            name=spec.name, index=spec.index, executor=ThreadPoolExecutor(1)
        ), _NoChannel(error)


def _check_in_reach(facts: Json, run: str) -> None:
    left = Workspace(workspace_path(facts["workspace"]).expanduser(), run).folder
    host = facts.get("host", platform.node() if facts["local"] else "the machine of its workers")
    if facts.get("login") or not (left.exists() or host == platform.node()):
        raise FedspanError(f"it cannot be reached from here. On {host}, remove {left} if it exists")


def _freed(exchange: Exchange) -> int | FedspanError:
    try:
        return parse(_Cleared, exchange.answer().entries).freed
    except AbsentError:
        seconds, retries = exchange.task.deadline, exchange.stats.retries
        queued = f"no worker answered within {seconds:g} s. Its job may be queued: run again"
        return FedspanError(retries[-1] if retries else queued)
    except FedspanError as error:
        return FedspanError(str(error).removeprefix(exchange.site.label).lstrip(": "))
