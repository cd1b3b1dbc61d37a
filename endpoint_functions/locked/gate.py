"""The one function that a locked site's workers run.

It authenticates a request, checks it against closed lists, applies the approved study, and writes
the audit line before the sealed answer leaves. What cannot be logged is not answered.
"""

import json
import os
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from endpoint_functions.bootstrap import prepare_worker, raise_if_timed_out
from endpoint_functions.common.errors import FedspanError, RefusalError
from endpoint_functions.common.keys import read_key
from endpoint_functions.common.text import printable
from endpoint_functions.locked import admission, anchor, audit, proof
from endpoint_functions.locked.approvals import Approval, all_approvals, read_profile
from endpoint_functions.locked.launches import Standing, admit
from endpoint_functions.locked.requests import check_message
from endpoint_functions.site.policy import Policy, withheld_error
from endpoint_functions.study.terms import sha256_of
from endpoint_functions.wire import sealing
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.sealing import PROTOCOL

_UNREAD = "its seal is broken, or is not for this site's key"


def answer(envelope: Any) -> Json:
    """`envelope` is whatever the service delivered. Only an endpoint's time limit raises."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # a locked site downloads nothing
    try:
        return Gate(Path(os.environ["FEDSPAN_LOCKED"])).answer(envelope)
    except Exception as error:
        raise_if_timed_out(error)
        traceback.print_exc()
        return {"locked": PROTOCOL, "refused": "it cannot use its key, approvals or audit log"}


class Gate:
    """One request's way through a locked site, whose records are in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._key = folder, read_key(folder / "key.pem")
        site = json.loads((folder / "site.json").read_bytes())
        self._root = Path(site["workspace"]).expanduser()
        self._proof: str | None = site.get("proof")
        self._facts: Json = {"who": None, "asked": None, "study": None}
        """For the audit line."""

    def answer(self, envelope: Any) -> Json:
        try:
            sender, frame = self._authenticate(envelope)
        except FedspanError:
            audit.append(self._folder, **self._facts, refused=_UNREAD)
            return {"locked": PROTOCOL, "key": self._key.public, "refused": _UNREAD}
        self._facts["who"], request_hash = sender, sealing.hash_of(envelope["sealed"])
        try:
            reply = self._serve(sender, frame, request_hash)
        except (Exception, SystemExit) as error:
            raise_if_timed_out(error)
            reply = {"error": withheld_error(error, self._root)}
        key = sealing.key_for(self._key, sender, "to researcher")
        sealed = sealing.seal(reply, key, request_hash)
        audit.append(self._folder, **self._facts, **admission.outcome(reply), bytes=len(sealed))
        return {"locked": PROTOCOL, "sealed": sealed}

    def _authenticate(self, envelope: Any) -> tuple[str, bytes]:
        match envelope:
            case {"protocol": int(protocol), "from": str(sender), "sealed": sealed, **rest}:
                is_canonical = len(sender) == 64 and sender == sender.lower() and sender.isalnum()
                if protocol == PROTOCOL and is_canonical and not rest:
                    key = sealing.key_for(self._key, sender, "to site")
                    return sender, sealing.authenticate(sealed, key)
        raise sealing.BrokenSealError(_UNREAD)

    def _serve(self, sender: str, frame: bytes, request_hash: bytes) -> Json:
        approvals = [one for one in all_approvals(self._folder) if one.study.researcher == sender]
        if not approvals:
            raise RefusalError(
                f"it has approved no study for your key ({sender[:16]}…). Send it the file from "
                "`fedspan study write`, for `fedspan study approve`. If it has done so, this is "
                "another key than the study's: copy researcher.pem from the folder ~/.fedspan "
                "where the study was written"
            )
        try:
            message = sealing.read_frame(frame)
        except FedspanError as error:
            raise RefusalError(printable(error, 300)) from None
        check_message(message)
        request = message["request"]
        task = request.get("task", {})
        asked = task.get("kind") or request["op"]
        self._facts |= {"asked": asked, "study": message["study"], "run": request["run"]}
        self._facts |= {"round": task["round"]} if task else {}
        approval = next((one for one in approvals if one.study.code == message["study"]), None)
        if approval is None:  # the researcher's own study, for the sender to compare
            latest = approvals[-1].study
            return {
                "refused": f"study {message['study']} is not approved",
                "approved": latest.model_dump(),
            }
        is_last = request["op"] == "clear"
        if not is_last:  # freeing the workspace harms nobody
            self._check_site()
            admission.check_in_force(approval)
        if time.time() > message["expires"]:
            return {"again": "a request had expired when it arrived. Is a clock wrong?"}
        run = sha256_of([sender, request["run"]])[:32]
        request = admission.under_study(request, approval, self._key.public)
        standing = admit(self._folder, run, message["launch"], request_hash, ends=is_last)
        if standing is Standing.SUPERSEDED:
            raise RefusalError(
                "this run was started again later, and only that launch goes on. If this one is "
                "the latest, set this machine's clock"
            )
        if standing is Standing.ENDED:
            raise RefusalError("this launch of the run has ended")
        reply = self._handle(request, approval, is_repeat=standing is Standing.REPEATED)
        if not is_last:  # it may have been revoked during a long task
            now = all_approvals(self._folder)
            admission.check_in_force(next(one for one in now if one.study.code == message["study"]))
        return reply

    def _check_site(self) -> None:
        if anchor.is_restored(self._folder):
            raise RefusalError(
                "its records were restored from a backup, so it may have revoked a study or spent "
                "a budget since. Ask its operator to approve the study again"
            )
        if self._proof and not proof.holds(Path(self._proof)):
            raise RefusalError(
                "its software has changed since its lock was tested. Ask its operator to stop the "
                "endpoint and start it again"
            )

    def _handle(self, request: Json, approval: Approval, *, is_repeat: bool) -> Json:
        prepare_worker(self._root)
        from endpoint_functions import entry  # torch is not imported for a stranger
        from endpoint_functions.job.approved import ApprovedStudy
        from endpoint_functions.site.workspace import Workspace

        study = approval.study
        if is_repeat and request["op"] == "clear":
            return {"freed": 0}
        workspace = Workspace(self._root, request["run"])
        # A repeated task gets the remembered reply, and never starts the work a second time.
        if is_repeat and "task" in request and not workspace.reply(request["task"]["id"]).exists():
            return {"again": "the service delivered a task twice"}
        site = study.site_with(self._key.public)
        assert site is not None
        code = self._folder / "code" / study.code
        profile = read_profile(self._folder, approval.profile) if "task" in request else None
        policy = Policy(
            approved=ApprovedStudy(
                study,
                site,
                approval.data,
                approval.paths,
                code,
                approval.rules,
                approval.fingerprint,
                profile,
            ),
            key=self._key,
            peers=tuple(peer.key for peer in study.sites if peer.role == "train"),
            records=anchor.anchor_of(self._folder),
            ledger=approval.ledger(self._folder),
            count_evaluation=partial(admission.count_evaluation, self._folder, approval),
        )
        os.environ["FEDSPAN_STUDY_DATA"] = approval.data or ""
        reply = entry.handle(request, self._root, policy)
        if "task" in request:
            self._facts["settings"] = admission.settings_of(request["task"], workspace.blobs)
        return reply
