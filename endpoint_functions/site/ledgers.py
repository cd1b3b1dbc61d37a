"""Which privacy ledger a site uses."""

import hashlib
import hmac
from functools import lru_cache

from endpoint_functions.data.sources.fingerprint import NOTHING
from endpoint_functions.job.parts import SiteSetup
from endpoint_functions.privacy.accountant import Accountant
from endpoint_functions.privacy.ledger import Ledger, create_ledger
from endpoint_functions.privacy.settings import HAS_LEDGER, Plan
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.wire.messages import Task

LEDGERS = "ledgers"
"""An open site's folder of them, in its workspace and beside the runs' folders."""

_ledger_at = lru_cache(maxsize=64)(Ledger)


def accountant_for(workspace: Workspace, site: SiteSetup, task: Task) -> Accountant | None:
    """A locked site has one ledger for its patients. Any other has one for each run."""
    if site.privacy is None:
        return None
    plan, policy = site.privacy_plan or Plan(), workspace.policy
    if policy:
        # Read afresh, as its operator may have put another in its place.
        return Accountant(site.privacy, plan, Ledger(policy.ledger), one_account=True)
    path = workspace.root / LEDGERS / f"{plan.run}.jsonl"
    if not plan.run:  # a question leaves nothing behind
        path = workspace.folder / "ledger.jsonl"
    if HAS_LEDGER not in task.setup:
        create_ledger(path)
    return Accountant(site.privacy, plan, _ledger_at(path), one_account=False)


def keyed(fingerprint: str, secret: bytes) -> str:
    """With a plain hash, whoever knew all the other samples could try guesses at the last."""

    def hidden(part: str) -> str:
        return hmac.digest(secret, part.encode(), hashlib.sha256).hex()[:16]

    samples, by, held = fingerprint.split("/")
    version, _, _ = samples.partition(":")
    return f"{version}:{hidden(samples)}/{by}/{held if held == NOTHING else hidden(held)}"
