"""The run folder. A kill at any moment leaves it at the end of some round."""

import json
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from endpoint_functions.common.atomic import remove_drafts, replacing, sync
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.locks import LockBusyError
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors, write_stream, write_tensors
from orchestrator.storage.blobs import BlobStore, StoredTensors
from orchestrator.storage.copies import original_of
from orchestrator.storage.files import (
    BLOBS,
    CHECKPOINT,
    CLIENTS,
    EXPERIMENT,
    FORMAT,
    HISTORY,
    MODEL,
    MODELS,
    OUTLINE,
    ROUNDS,
    RUN,
    read_checkpoint,
    read_clients,
    read_info,
    read_model_rounds,
)
from orchestrator.storage.history import PAGE, read_history, save_outline
from orchestrator.storage.liveness import Pulse, folder_lock
from orchestrator.storage.logs import remove_logs
from orchestrator.storage.state import State


def new_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def load_state(path: Path) -> State:
    try:
        return State.from_json(read_checkpoint(path), BlobStore(path / BLOBS))
    except (OSError, KeyError, TypeError) as error:
        raise FedspanError(
            f"the checkpoint in {path} is damaged ({error}). Restore the folder, or start a new "
            f"run from its {MODEL}"
        ) from error


class RunFolder:
    """A run's folder, which this process holds for writing until `close`.

    It owns the run's `State`: `state` is the latest, and `checkpoint` the one on disk. They differ
    between `stage` and `commit`, so that the next round's tasks go out before the disk is synced.
    """

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path = path
        self._held = ExitStack()
        try:
            path.mkdir(parents=True, exist_ok=True)
            # `fedspan status` may hold it for an instant.
            self._held.enter_context(folder_lock(path, timeout=0.2))
        except LockBusyError:
            raise FedspanError(
                f"another run is writing to {path}. Stop it first, or choose another folder"
            ) from None
        except OSError as error:
            raise FedspanError(
                f"the run folder {path} cannot be made ({error.strerror}). Choose another"
            ) from error
        try:
            self._open(resume)
        except BaseException:
            self._held.close()
            raise
        self._pulse = Pulse(path)

    def _open(self, resume: bool) -> None:
        path = self.path
        ours = (path / RUN).exists()
        names = (
            MODEL,
            HISTORY,
            OUTLINE,
            CLIENTS,
            EXPERIMENT,
            CHECKPOINT,
            BLOBS,
            "incoming",
            MODELS,
        )
        foreign = not ours and any((path / name).exists() for name in names)
        # A start that failed before its first round holds nothing that could be lost.
        lost_checkpoint = ours and not (path / CHECKPOINT).exists() and (path / MODEL).exists()
        overwritten = f"{path} already holds results, which would be overwritten"
        if foreign or lost_checkpoint:
            raise FedspanError(f"{overwritten}. Choose another folder")
        earlier = read_info(path) if ours else {}
        checkpoint, self.history = read_checkpoint(path), read_history(path)
        if not resume and (self.history or checkpoint.get("round")):
            fix = "Continue it with resume=True (`fedspan resume`), or choose another folder"
            raise FedspanError(f"{overwritten}. {fix}")
        resumed = resume and bool(checkpoint)
        if resume and len(self.history) != checkpoint.get("round", 0):
            raise FedspanError(
                f"{path / (HISTORY if checkpoint else CHECKPOINT)} is gone, so the run cannot be "
                "resumed. Restore it, or start a new run in another folder"
            )
        self.info: Json = earlier if resumed else {"id": secrets.token_hex(8)}
        if resumed:
            read_clients(path)  # damage in these must show before any training
            read_model_rounds(path)
            self._part_from_original(has_client_state=bool(checkpoint["pointers"]))
        self.info |= {"format": FORMAT, "folder": str(path.resolve())}
        if not resumed:
            (path / CHECKPOINT).unlink(missing_ok=True)
            if ours:
                remove_logs(path)
            self.update_info(status="starting", created=time.strftime("%Y-%m-%dT%H:%M:%S%z"))
        (path / BLOBS).mkdir(exist_ok=True)
        self.store = BlobStore(path / BLOBS)
        self.state = self.checkpoint = load_state(path) if resumed else None
        self._unsaved_record = b""
        self.proposed: Json = {}
        """Facts that run.json takes with the next round."""
        with (path / HISTORY).open("ab+") as file:
            file.seek(0)
            self._history_end = file.truncate(sum(len(file.readline()) for _ in self.history))
        (path / OUTLINE).unlink(missing_ok=True)  # the history may have been restored from a copy
        if len(self.history) >= PAGE:
            save_outline(path, len(self.history))
        self.sweep()
        remove_drafts(path)

    def _part_from_original(self, *, has_client_state: bool) -> None:
        """A copy gets an id of its own, unless it needs what the sites keep under the old one."""
        original = original_of(self.path, self.info)
        if original and has_client_state:
            raise FedspanError(
                f"{self.path} is a copy of {original}, and the sites keep client state for only "
                "one of them. Resume the original, or delete it to go on with the copy, or start "
                "a new run from the copy's model"
            )
        if original:
            self.info["id"] = secrets.token_hex(8)

    def update_info(self, **facts: Any) -> None:
        self.info.update(facts)
        self.write(RUN, self.info, indent=1)

    def write(self, name: str, value: object, indent: int | None = None) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps(value, indent=indent).encode())
            file.flush()
            os.fsync(file.fileno())

    def stage(self, state: State, record: Json | None) -> None:
        """Note a finished round. `commit` makes it last, which can wait until the next is sent."""
        line = json.dumps(record).encode() + b"\n" if record else b""
        self.state, self._unsaved_record = state, line

    def propose(self, state: State, facts: Json) -> None:
        """Go on under changes. Until a round has ended under them, the folder stays as it was."""
        self.state, self.proposed = state, facts

    def commit(self) -> None:
        """Only replacing the checkpoint's index counts, so this is safe to interrupt and redo."""
        state, line = self.state, self._unsaved_record
        if state is None or state is self.checkpoint or (self.proposed and not line):
            return
        synced = self.checkpoint.files() if self.checkpoint else set()
        sync(map(self.store.path, state.files() - synced))
        with (self.path / HISTORY).open("rb+") as file:
            file.seek(self._history_end)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self.write(CHECKPOINT, state.to_json())
        sync([self.path / CHECKPOINT])  # with its name, before a sweep takes the last one's blobs
        self.checkpoint, self._history_end = state, self._history_end + len(line)
        if self.proposed:
            self.update_info(**self.proposed)
            self.proposed = {}
        if line and state.round % PAGE == 0:
            save_outline(self.path, state.round)

    def amend(self, record: Json) -> None:
        """Put this in the place of the last round's record."""
        self.commit()
        with (self.path / HISTORY).open("rb") as file:
            earlier = file.read(self._history_end)[:-1].rpartition(b"\n")
        (self.path / OUTLINE).unlink(missing_ok=True)
        with replacing(self.path / HISTORY) as file:
            self._history_end = file.write(
                b"".join([*earlier[:2], json.dumps(record).encode(), b"\n"])
            )
            file.flush()
            os.fsync(file.fileno())

    def sweep(self, in_use: Iterable[str] | None = None) -> None:
        """Remove the blobs that the checkpoint does not need.

        During a run, those `in_use` stay too, as do those of the round that is under way.
        """
        checkpoint = self.checkpoint
        needed = checkpoint.files() if checkpoint else set()
        if checkpoint is None or in_use is None:
            self.store.patches.clear()
            self.store.keep_only(needed)
            return
        needed |= {*in_use, *(tensors.name for tensors in checkpoint.broadcast.values())}
        self.store.keep_only(needed, and_rounds_after=checkpoint.round)

    def export(self, state: State, aliases: dict[str, str]) -> None:
        """Write the model under every name of its state dict, for plain torch to load."""
        sources: dict[str, tuple[StoredTensors, str]] = {
            name: (stored, name)
            for stored in (state.frozen, state.model if state.best is None else state.best)
            for name in stored
        }
        sources |= {alias: sources[name] for alias, name in aliases.items()}
        layout = {key: stored.layout[name] for key, (stored, name) in sources.items()}
        write_stream(self.path / MODEL, layout, (stored[name] for stored, name in sources.values()))
        sync([self.path / MODEL])

    def export_personal(self, models: Mapping[int, Tensors], round: int) -> None:
        """A client that did not answer keeps the file of an earlier round, which `Run` names."""
        if not models:
            return
        (self.path / MODELS).mkdir(exist_ok=True)
        paths = {client: self.path / MODELS / f"{client}.safetensors" for client in models}
        for client, weights in models.items():
            write_tensors(paths[client], weights)
        sync(paths.values())
        fetched = dict.fromkeys(map(str, models), round)
        self.write(f"{MODELS}/{ROUNDS}", read_model_rounds(self.path) | fetched)

    def close(self) -> None:
        self._pulse.stop()
        self._held.close()
