"""What a locked site's approved study imposes on a task."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint_functions.bootstrap import log_privately
from endpoint_functions.common.errors import RefusalError
from endpoint_functions.common.keys import KeyPair

if TYPE_CHECKING:  # it needs torch, which the gate does not import for a stranger
    from endpoint_functions.job.approved import ApprovedStudy
    from endpoint_functions.study.profile import Profile

_STAYS = (
    "the text of an error stays at a locked site. Ask its operator to read it with "
    "`fedspan endpoint logs NAME`"
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The gate makes it from the approval, never from a request, and puts it on the `Workspace`.

    An open site has none.
    """

    approved: "ApprovedStudy"
    """It builds the setup and the job, and refuses what differs from the study."""
    key: KeyPair
    peers: tuple[str, ...]
    """The public keys of the study's training sites, in its order. This site's may be one."""
    records: Path
    """A folder for what must outlast the workspace, and no backup may restore."""
    ledger: Path
    """The privacy spent on these patients, by all runs and studies. Approving a study makes it."""
    count_evaluation: Callable[[], None]
    """It raises once a study without privacy has had as many as the site allows."""

    @property
    def profile(self) -> "Profile":
        assert self.approved.profile is not None
        return self.approved.profile

    @property
    def is_private(self) -> bool:
        return self.approved.study.is_private


def withheld_error(error: BaseException, workspace: Path) -> dict[str, Any]:
    """An exception as it leaves a locked site: only its type, unless it is a refusal."""
    kind = type(error).__name__
    is_refusal = isinstance(error, RefusalError)
    if error.__cause__ or not is_refusal:
        with suppress(OSError):
            workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        log_privately("".join(traceback.format_exception(error)), workspace)
    message = str(error)[:4000] if is_refusal else f"it failed with {kind}, and {_STAYS}"
    return {"type": kind, "message": message, "ours": True}
