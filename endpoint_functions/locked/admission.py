"""Applying an approved study to a well-formed request, and summing up its answer for the log."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.locked.approvals import Approval
from endpoint_functions.privacy.accountant import BudgetSpentError
from endpoint_functions.study.differences import differences, refusal_of
from endpoint_functions.study.terms import FREE_TRAINING, Study, StudySite, sha256_of
from endpoint_functions.wire.messages import Json

if TYPE_CHECKING:
    from endpoint_functions.site.kind import Kind

_RENEW = "Ask the site to approve a new one, from `fedspan study write`"


def check_in_force(approval: Approval) -> None:
    code, day = approval.study.code, (approval.revoked or "")[:10]
    refusals = {
        "revoked": f"it revoked study {code} on {day}. {_RENEW}",
        "suspended": (
            f"it suspended study {code} on {day}, when it approved {approval.successor}: a private "
            "study must be the only one on its patients. Ask its operator which is to run"
        ),
        "expired": f"study {code} expired after {approval.last_day}. {_RENEW}",
        "waiting for confirmation": (
            f"it approved study {code} with an earlier fedspan, which did not show it the data. "
            f"Ask its operator to confirm it, with `fedspan study approve {code}`"
        ),
    }
    if approval.state in refusals:
        raise RefusalError(refusals[approval.state])


def count_evaluation(folder: Path, approval: Approval) -> None:
    """Without noise, each evaluation under new weights tells more of the held-out patients."""
    if approval.evaluations is None:
        return
    with approval.evaluation_tally(folder).open("ab", buffering=0) as tally:
        tally.write(b".")
        if tally.tell() > approval.evaluations:
            raise BudgetSpentError(
                f"it has given the {approval.evaluations:,} evaluations that it allows without "
                "privacy. Raise evaluate_every, and ask its operator to approve the study again"
            )


def under_study(request: Json, approval: Approval, own_key: str) -> Json:
    """The request as the site will carry it out.

    Its run and launch get names that hold the approval, so that no file or cached object of one
    study can serve another.
    """
    study = approval.study
    site = study.site_with(own_key)
    if site is None:
        raise RefusalError(f"it is not among the sites of study {study.code}")
    inbound = request.get("inbound", {})
    if inbound.get("carrier") == "store":
        asked = {"store": inbound["store"], "folder in the store": inbound["prefix"]}
        approved = {
            "store": site.store and {"kind": "files", "url": site.store},
            "folder in the store": f"fedspan-{request['run']}",
        }
        if found := differences(approved, asked):
            raise refusal_of(found, study.code)
    request = request | {"run": f"{approval.binding}-{request['run']}"}
    if task := request.get("task"):
        launch = sha256_of([approval.binding, task["launch"]])[:32]
        arguments = _arguments(task, study, site)
        request["task"] = task | {"launch": launch, "arguments": arguments}
    return request


def _kind(task: Json) -> "Kind":
    from endpoint_functions.site.tasks import KINDS  # torch is not imported for a stranger

    return KINDS[task["kind"]]


def _arguments(task: Json, study: Study, site: StudySite) -> Json:
    kind = _kind(task)
    if kind.trains and site.role != "train":
        raise refusal_of(["it is asked to train, and was approved as a test site"], study.code)
    if not kind.in_study(study):
        unused = f"it is asked to {kind.name}, which the study does not include"
        raise refusal_of([unused], study.code)
    return kind.under_study(task["arguments"], study)


def settings_of(task: Json, blobs: Path) -> Json:
    """What the researcher chose for a task, by which the log tells odd work from ordinary."""
    settings: Json = {}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        free = json.loads((blobs / task["setup"]["site"]).read_bytes())["training"]
        numbers = {name: free[name] for name in FREE_TRAINING if free.get(name) is not None}
        if _kind(task).trains:
            settings |= {name: float(value) for name, value in numbers.items()}
        with (blobs / task["groups"]["model"]).open("rb") as file:
            settings["weights"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if task["kind"] == "evaluate":
        settings["on"] = sorted(task["arguments"]["parts"].values())
    return settings


def outcome(answer: Json) -> Json:
    """What left, and what was refused or failed."""
    reply = answer.get("reply", {})
    errors = [failure["error"] for failure in reply.get("failures", ())]
    errors += [answer["error"]] if "error" in answer else []
    refused = RefusalError.__name__, BudgetSpentError.__name__
    refusals = [error["message"] for error in errors if error["type"] in refused]
    refusals += [answer[name] for name in ("refused", "again") if name in answer]
    left = [name for name, value in answer.items() if value and name not in ("reply", "outbound")]
    left += [name for name, value in reply.items() if value and name != "entries"]
    left += [f"entries.{key}" for key in reply.get("entries", ())]
    return {
        "left": sorted(left),
        "files": sum(answer.get("outbound", {}).get("sizes", {}).values()),
        "refused": refusals[0] if refusals else None,
        "failed": errors[0]["type"] if errors and not refusals else None,
    }
