"""Each new version of a tensor group, with the patch that takes a site there from the last."""

from collections.abc import Container

from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.codecs.lossy import residual_layout
from endpoint_functions.wire.patch import write_patch
from endpoint_functions.wire.tensors import Tensors, layout_of, writing
from orchestrator.storage.blobs import BlobStore, PatchLink, StoredTensors

LONGEST_CHAIN = 16


def publish_exactly(
    store: BlobStore, name: str, tensors: Tensors, previous: StoredTensors | None, *, patched: bool
) -> StoredTensors:
    """`patched` is false when every site shares this disk, and no patch would be used."""
    version = store.put(name, tensors)
    if patched and previous is not None and version.has_layout(previous.layout):
        step = PatchLink(previous.name, f"{name}.patch", name, lossy=False)
        write_patch(store.path(step.patch), version, previous, codecs_for(None)[0])
        _extend_chain(store, step)
    return version


def publish_compressed(
    store: BlobStore,
    name: str,
    tensors: Tensors,
    previous: StoredTensors,
    compression: str,
    exact: Container[str],
    residual: Tensors | None,
) -> tuple[StoredTensors, StoredTensors]:
    """The new version is what the patch decodes to, so both sides hold the same bits. What the
    patch leaves out is returned too, to be sent with the next."""
    step = PatchLink(previous.name, f"{name}.patch", name, lossy=True)
    patch, codec = store.path(step.patch), codecs_for(compression)[0]
    layout, left_out = layout_of(tensors), f"{name}.residual"
    with (
        writing(store.path(name), layout, to_sync=True) as put_decoded,
        writing(store.path(left_out), residual_layout(layout, exact), to_sync=True) as put_residual,
    ):
        write_patch(
            patch,
            tensors,
            previous,
            codec,
            exact=exact,
            residual=residual,
            put_residual=put_residual,
            put_decoded=put_decoded,
        )
    _extend_chain(store, step)
    return store.open(name), store.open(left_out)


def _extend_chain(store: BlobStore, last: PatchLink) -> None:
    """Keep earlier patches too, for a site that sat out, while they beat sending the whole."""
    room = store.path(last.target).stat().st_size
    chain: list[PatchLink] = []
    for step in reversed((*store.patches.get(last.base, ()), last)[-LONGEST_CHAIN:]):
        room -= store.path(step.patch).stat().st_size
        if room < 0:
            break
        chain.insert(0, step)
    store.patches[last.target] = tuple(chain)
