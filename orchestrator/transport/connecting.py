"""Choosing the channel and the carrier for a site."""

from collections.abc import Sequence
from pathlib import Path

from endpoint_functions.bootstrap import workspace_path
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.wire.messages import Json
from orchestrator.storage.blobs import BlobStore
from orchestrator.support.threads import cores, worker_threads
from orchestrator.transport.caller import RetryingCaller
from orchestrator.transport.carriers import Carrier
from orchestrator.transport.carriers.chunks import ChunkCarrier
from orchestrator.transport.carriers.disk import DiskCarrier
from orchestrator.transport.carriers.store import StoreCarrier
from orchestrator.transport.carriers.stream import StreamCarrier
from orchestrator.transport.channel import Channel
from orchestrator.transport.executor import ExecutorChannel
from orchestrator.transport.local import LocalChannel
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.transport.ssh.channel import SshChannel
from orchestrator.transport.transport import Transport

MOST_DEFAULT_WORKERS = 16


def local_workers(sites: Sequence[SiteSpec]) -> int:
    """How many workers the local sites get between them."""
    here = [site for site in sites if site.is_local]
    asked = sum(site.workers or 0 for site in here)
    others = sum(len(site.clients) for site in here if site.workers is None)
    room = min(cores(), MOST_DEFAULT_WORKERS) - asked
    return asked + min(others, max(room, 1))


def channel_key(site: SiteSpec) -> object:
    """Sites at one endpoint share its channel, so that their calls can share a request."""
    if site.endpoint_id:
        return site.endpoint_id, site.identity, repr(dict(site.endpoint_config or {}))
    return site.name


def open_channel(site: SiteSpec, pool_size: int) -> Channel:
    """`pool_size` is the federation's `local_workers`."""
    if site.endpoint_id:
        from orchestrator.transport.globus.channel import GlobusChannel  # the SDK is slow to import

        return GlobusChannel(
            site.endpoint_id, identity=site.identity, endpoint_config=site.endpoint_config
        )
    if site.login:
        return SshChannel(site.login, site.workers or 1)
    if site.executor is not None:
        return ExecutorChannel(site.executor)
    return LocalChannel(pool_size)


def open_transport(
    site: SiteSpec, channel: Channel, *, run: str, store: BlobStore, inbox: Path, pool_size: int
) -> Transport:
    """`run` names the site's folder in its workspace, which another site may share."""
    constants: Json = {"run": run, "workspace": site.workspace}
    caller: RetryingCaller
    carrier: Carrier
    if site.is_local:
        root = workspace_path(site.workspace).expanduser().absolute()
        constants |= {"workspace": str(root), "threads": worker_threads(pool_size)}
        caller = RetryingCaller(channel, constants, probing=False)
        carrier = DiskCarrier(Workspace(root, run))
    elif isinstance(channel, SshChannel):
        caller = RetryingCaller(channel, constants, probing=False)
        carrier = StreamCarrier(channel, site.workspace, run)
    elif site.public_key:
        from orchestrator.transport.sealed import SealedCaller  # an open run needs no keys

        caller = SealedCaller(channel, site, run)
        carrier = ChunkCarrier(caller, site.name)
    else:
        caller = RetryingCaller(channel, constants, probing=True)
        carrier = ChunkCarrier(caller, site.name)
    if site.store:
        ledger = inbox.with_name(f"stored-{run}")
        sealed = site.public_key is not None
        carrier = StoreCarrier(caller, site.store, f"fedspan-{run}", ledger, sealed=sealed)
    queue_note = channel.queue_note if isinstance(channel, SshChannel) else lambda: None
    return Transport(site, caller, carrier, store, inbox, queue_note)
