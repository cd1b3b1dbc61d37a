"""One run's folder at a site: blobs, replies and client state, shared by the site's workers."""

import json
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NoReturn

from endpoint_functions.bootstrap import describe_error
from endpoint_functions.common.atomic import remove, sync, write_json
from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.common.locks import locked
from endpoint_functions.site import capture
from endpoint_functions.site.policy import Policy, withheld_error
from endpoint_functions.wire import checksums
from endpoint_functions.wire.messages import (
    Assignment,
    Json,
    Task,
    as_json,
    is_older,
    matches_its_hash,
    parse,
    plain_name,
)
from endpoint_functions.wire.patch import verify_patch
from endpoint_functions.wire.replies import Reply
from endpoint_functions.wire.tensors import TensorFile, Tensors, groups_in, joined, write_tensors

FORMAT = 1
_LOCKS_FIX = (
    "Put the workspace where they can, as on the cluster's scratch: register the endpoint with "
    "--workspace, or give Site(workspace=...)"
)


class _CachedTensors(TensorFile):
    def refuse(self, cause: Exception) -> NoReturn:
        _discard(self.path)


def _discard(blob: Path) -> NoReturn:
    """A damaged blob becomes a missing one, which the orchestrator sends again."""
    blob.unlink(missing_ok=True)
    raise BadReplyError(f"its copy of {blob} was damaged, and has been removed")


class Workspace:
    """One run's files at one site. Every request makes one, to reach them.

    Names come from the orchestrator, so each passes `plain_name` here before it becomes a path.
    """

    def __init__(self, root: Path, run: str, policy: Policy | None = None) -> None:
        if not re.fullmatch(r"\w[\w-]*", run):
            raise FedspanError(f"{run!r} is not the id of a run")
        self.root, self.policy = root, policy
        self.folder = root / f"run-{run}"
        self.blobs = self.folder / "blobs"
        self.incoming = self.folder / "incoming"
        self.tasks = self.folder / "tasks"
        self.states = self.folder / "states"
        self.code = self.folder / "code"

    def open(self) -> "Workspace":
        """Make what is absent: a purge may have taken any part of it."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.folder, self.blobs, self.incoming, self.tasks):
            folder.mkdir(mode=0o700, exist_ok=True)
        marker = self.folder / "workspace.json"
        try:
            is_newer = json.loads(marker.read_bytes())["format"] > FORMAT
        except (FileNotFoundError, ValueError, LookupError, TypeError):  # or left by a power cut
            write_json(marker, {"format": FORMAT})
            return self
        if is_newer:
            raise FedspanError(f"{self.folder} was written by a newer fedspan: upgrade fedspan")
        return self

    def lock(self, name: str, timeout: float) -> AbstractContextManager[object]:
        return locked(self.tasks / f"{plain_name(name)}.lock", timeout, fix=_LOCKS_FIX)

    def blob(self, name: str) -> Path:
        return self.blobs / plain_name(name)

    def tensors(self, blob: str) -> TensorFile:
        return _CachedTensors(self.blob(blob), trusting=True)

    def missing(self, task: Task) -> list[str]:
        return [name for name in task.blobs if not self.blob(name).exists()]

    def json(self, blob: str) -> Json:
        if not matches_its_hash(self.blob(blob)):
            _discard(self.blob(blob))
        value: Json = json.loads(self.blob(blob).read_bytes())
        return value

    def reply(self, task: str, share: int | None = None) -> Path:
        """Where a task's reply is kept, or one share's while it waits for the others."""
        suffix = "reply" if share is None else f"part{share:d}"
        return self.tasks / f"{plain_name(task)}.{suffix}"

    @contextmanager
    def draft(self, task: Task) -> Iterator[Path]:
        """A place for tensors that are too large to hold, which no request can name."""
        path = self.tasks / f"{plain_name(task.id)}.{secrets.token_hex(8)}.tensors"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def write_reply(self, task: Task, reply: Reply, share: int | None = None) -> None:
        """A checkpoint may name the client state of any reply, so that is synced first."""
        if states := [self._state(owner, task.id) for owner in reply.stateful]:
            sync(states, folders=[states[0].parent, self.states, self.folder])
        content = as_json(reply)
        kept: Json = {
            "launch": task.launch,
            "reply": content,
            "digest": digest(json.dumps(content)),
        }
        if task.raw:  # all its workers are on one machine
            kept["verdicts"] = checksums.verdicts(map(self.blob, reply.blobs))
        write_json(self.reply(task.id, share), kept)

    def read_reply(self, task: Task, share: int | None = None) -> Reply | None:
        """An earlier result, if it and its files are whole. Otherwise the work is done again.

        After a resume, so are failures and tasks without a model, as the data may have changed.
        """
        try:
            kept = json.loads(self.reply(task.id, share).read_bytes())
            if "digest" in kept and kept["digest"] != digest(json.dumps(kept["reply"])):
                return None
            reply, resumed = parse(Reply, kept["reply"]), kept["launch"] != task.launch
            if resumed and (reply.failures or reply.masks_used or not task.groups):
                return None
            if not resumed:
                checksums.adopt(kept.get("verdicts", ()))
            are_patches = reply.updates and not task.raw and (share is None or task.single)
            for name in reply.blobs:
                if are_patches:
                    verify_patch(self.blob(name))
                else:
                    self.tensors(name)
            if resumed or share is None:  # not again for each share that has just finished
                for owner in reply.stateful:
                    TensorFile(self._state(owner, task.id))
        except (FileNotFoundError, BadReplyError, ValueError, LookupError, TypeError):
            return None
        return reply

    def _state(self, owner: int, task: str) -> Path:
        return self.states / f"{owner:d}" / plain_name(task)

    def read_state(self, owner: Assignment) -> dict[str, Tensors]:
        if owner.state is None:
            return {}
        path = self._state(owner.client, owner.state)
        try:
            return groups_in(TensorFile(path, trusting=True))
        except BadReplyError as error:
            raise FedspanError(
                f"its client state {path} is damaged ({error.__cause__}). Only the site holds it: "
                "restore that file, or start a new run from this one's model"
            ) from error
        except FileNotFoundError as error:
            raise FedspanError(
                f"its client state is gone from {self.states}: the workspace was "
                "purged or cleaned, or is not shared by all the site's workers. Restore that "
                "folder or start a new run, with a workspace that is kept"
            ) from error

    def state_edition(self, owner: Assignment) -> tuple[object, ...]:
        path = self._state(owner.client, str(owner.state))
        return path, *checksums.edition(path)

    def write_state(self, owner: Assignment, task: Task, state: Mapping[str, Tensors]) -> None:
        """Add a version. Earlier ones go only when no checkpoint or task can name them."""
        path = self._state(owner.client, task.id)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(path, joined(state), to_sync=True)
        _remove_older(path.parent, task, keep={owner.state, owner.checkpointed_state})

    def sweep(self, task: Task) -> None:
        for folder in (self.blobs, self.incoming, self.tasks):
            _remove_older(folder, task, keep=set(task.blobs))

    def describe(self, error: BaseException) -> Json:
        """An error as it is sent, with what its client, or else its task, had printed."""
        if self.policy:
            return withheld_error(error, self.root)
        transcript = capture.current()
        output = transcript.take_failed() if transcript else ""
        return describe_error(error, self.root) | {"output": output}

    def clear(self, *, keep_states: Collection[str]) -> int:
        """Remove this run's files but the client states that these tasks wrote. Count the bytes."""
        whole = not (keep_states and self.states.exists())
        folders = [self.folder] if whole else [self.blobs, self.incoming, self.tasks]
        kept = set(keep_states)
        outdated = [] if whole else [p for p in _files_in([self.states]) if p.name not in kept]
        freed = sum(path.stat().st_size for path in (*_files_in(folders), *outdated))
        for path in outdated:
            path.unlink(missing_ok=True)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        # NFS renames a file that is still open, and removes it itself once it is closed.
        if any(not path.name.startswith(".nfs") for path in _files_in(folders)):
            raise FedspanError(
                f"some files in {self.folder} cannot be removed. See that the account of the "
                "site's workers may write there, or remove the folder yourself"
            )
        return freed


def _files_in(folders: list[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def _remove_older(folder: Path, task: Task, keep: set[str | None]) -> None:
    for path in folder.iterdir():
        if is_older(path.name, task.oldest_needed_round) and path.name not in keep:
            remove(path)
