"""The orchestrator's immutable files: model versions, algorithm state, and replies that wait."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from torch import Tensor

from endpoint_functions.common.atomic import link, replacing
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.wire.messages import is_hashed_blob, matches_its_hash, round_of
from endpoint_functions.wire.tensors import Layout, TensorFile, Tensors, write_stream, write_tensors

_RESTORE = "Restore the run folder from a copy, or start a new run from its model.safetensors"


class StoredTensors(TensorFile):
    """A blob of read-only tensors, which take no memory until they are looked at."""

    def __init__(self, path: Path, *, trusting: bool = False) -> None:
        try:
            super().__init__(path, trusting=trusting)
        except FileNotFoundError:
            raise FedspanError(f"{path} is gone. {_RESTORE}") from None

    def refuse(self, cause: Exception) -> NoReturn:
        raise FedspanError(f"{self.path} is damaged ({cause}). {_RESTORE}") from cause

    @property
    def name(self) -> str:
        return self.path.name

    def __getitem__(self, name: str) -> Tensor:
        try:
            return super().__getitem__(name)
        except FileNotFoundError:
            raise FedspanError(
                f"{self.path} is gone. If an algorithm kept these tensors from an earlier round, "
                "it must put them in round.state; otherwise restore the run folder"
            ) from None


class PatchLink(NamedTuple):
    """The blob `patch` turns the version `base` into the version `target`."""

    base: str
    patch: str
    target: str
    lossy: bool


class BlobStore:
    """A folder of blobs by name, and the patches that lead to each.

    The round writes to it, and the transport reads from it. A file stays until `keep_only` is
    called without its name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.patches: dict[str, tuple[PatchLink, ...]] = {}
        """For each version, the chain that leads to it from earlier ones, oldest first."""

    def path(self, name: str) -> Path:
        return self.folder / name

    def open(self, name: str) -> StoredTensors:
        return StoredTensors(self.path(name), trusting=True)

    def verify(self, name: str) -> None:
        """Before a blob is sent again: the damage that a site found may have come from here."""
        path = self.path(name)
        if not is_hashed_blob(name):
            StoredTensors(path)
        elif not matches_its_hash(path):
            raise FedspanError(f"{path} is damaged. Resume the run, which writes it again")

    def put_bytes(self, name: str, content: bytes) -> str:
        """The blob's name, which always ends in its SHA-256, so that a site can verify it."""
        if not is_hashed_blob(name):
            name = f"{name}-{hashlib.sha256(content).hexdigest()}"
        with replacing(self.path(name)) as file:
            file.write(content)
        return name

    def put_stream(self, name: str, layout: Layout, tensors: Iterable[Tensor]) -> StoredTensors:
        write_stream(self.path(name), layout, tensors)
        return self.open(name)

    def put(self, name: str, tensors: Tensors) -> StoredTensors:
        """For what a checkpoint may come to name."""
        if isinstance(tensors, TensorFile):
            link(tensors.path, self.path(name))
        else:
            write_tensors(self.path(name), tensors, to_sync=True)
        return self.open(name)

    def keep_only(self, names: Iterable[str], *, and_rounds_after: int | None = None) -> None:
        """Remove every file but these, their patches, and those of rounds that are under way."""
        kept = set(names)
        present = [path.name for path in self.folder.iterdir()]
        if and_rounds_after is not None:
            kept |= {name for name in present if (round_of(name) or 0) > and_rounds_after}
        self.patches = {name: chain for name, chain in self.patches.items() if name in kept}
        kept |= {step.patch for chain in self.patches.values() for step in chain}
        for name in present:
            if name not in kept:
                self.path(name).unlink(missing_ok=True)
