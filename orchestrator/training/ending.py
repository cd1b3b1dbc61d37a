"""The failure that ends a run: its message, its events, and where a notebook shows it."""

from collections.abc import Iterable
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.wire.messages import Json
from orchestrator.session.exchange import AbsentError
from orchestrator.session.roster import SiteSession
from orchestrator.storage.contents import ending_of
from orchestrator.storage.liveness import UNDER_WAY
from orchestrator.support.brief_errors import frames_here, sentence_of
from orchestrator.support.progress import Progress
from orchestrator.training.record import MOST_EVENTS
from orchestrator.transport.site_errors import SiteError, with_failed_line
from orchestrator.views.kernel import kernel_shell, viewed_in_this_cell
from orchestrator.views.live import LiveView


def message_of(error: Exception) -> str:
    if isinstance(error, FedspanError):
        return str(error)
    return with_failed_line(sentence_of(error), frames_here(error))


def events_of_ending(error: Exception, sites: Iterable[SiteSession]) -> list[Json]:
    """An event for each cause at a site, then one for the end itself.

    Their round never got a record, so they cannot be in the history.
    """
    names = {site.label: site.name for site in sites}

    def event(kind: str, message: str) -> Json:
        site = next((name for label, name in names.items() if message.startswith(label)), None)
        return {"kind": kind, "site": site, "message": message}

    causes = error.causes[: MOST_EVENTS - 1] if isinstance(error, SiteError) else ()
    if not causes:
        return [event("failure", message_of(error))]
    headline = str(error).partition(":\n")[0]
    return [
        *(event("absent" if isinstance(c, AbsentError) else "failure", str(c)) for c in causes),
        event("failure", f"the run ended, as {headline}"),
    ]


def earlier_failures(info: Json, rounds: int) -> Json:
    """What run.json keeps of a failure or a kill, when the next launch takes its place there."""
    if info["status"] == "failed":
        status, events = "failed", ending_of(info)
    elif info["status"] in UNDER_WAY:  # though this process holds the folder
        message = "the run's process ended without closing it"
        status, events = "killed", [{"kind": "failure", "site": None, "message": message}]
    else:
        return {}
    ending = {"round": rounds + 1, "status": status, "events": events}
    return {"resumed_after": [*info.get("resumed_after", ()), ending], "error": None, "ending": []}


def tell_once(error: Exception, progress: Progress, view: LiveView) -> None:
    """If the error goes on to end the card's cell, Jupyter shows it there, and the card need not.

    An error that the user catches stays in the card.
    """
    if progress.folder not in viewed_in_this_cell():
        return
    events = kernel_shell().events

    def after_the_cell(result: Any) -> None:
        events.unregister("post_run_cell", after_the_cell)
        if result and result.error_in_exec is error:
            progress.error_is_below = True
            view.redraw()
            progress.error_is_below = False  # a handle may show the card in another cell

    events.register("post_run_cell", after_the_cell)
