"""Holding a resumed run against its folder, once its sites have answered."""

from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import TensorRoles
from orchestrator.session.placement import stored_sites
from orchestrator.session.session import Session
from orchestrator.storage.folder import RunFolder
from orchestrator.support.progress import log
from orchestrator.training.changes import (
    Change,
    adjusted,
    changed_data,
    changed_settings,
    refuse,
    refuse_redrawn,
)
from orchestrator.training.config import RunConfig


def resume(
    config: RunConfig, session: Session, folder: RunFolder, roles: TensorRoles, found: Json
) -> None:
    """Refuse or accept what differs from the folder, and tell it what holds from now on.

    `found` is what run.json would say of this launch, were it a new run.
    """
    info, state = folder.info, folder.state
    assert state is not None
    known_data: Json = info.get("fingerprints", {})
    # A site that was absent then, or is now, has facts on one side only.
    facts_then = {key: fact for key, fact in info["facts"].items() if key in found["facts"]}
    facts_now = {key: found["facts"][key] for key in facts_then}
    changes = [
        *changed_settings(info["settings"], found["settings"]),
        *changed_settings(facts_then, facts_now),
        *changed_data(known_data, found["fingerprints"]),
        *_changed_clients(stored_sites(info), found["sites"]),
    ]
    if not config.test:
        refuse_redrawn(known_data, session.sites, "give the site another name")
    refuse(changes, accepted=config.accept_changes)
    recorded: list[Json] = list(info.get("changes", ()))
    if changes:
        state, changes = adjusted(state, changes, config.algorithm, roles)
        for change in changes:
            log.warning("from round %d: %s", state.round + 1, change.message)
            recorded.append({"round": state.round + 1, "message": change.message})
    if recorded:
        session.revise(recorded, known_data | found["fingerprints"])
    earlier = {facts["index"]: facts for facts in stored_sites(info)}
    for site, facts in zip(session.sites, found["sites"], strict=True):
        if before := earlier.pop(site.index, None):
            session.keep_workers(site, before["workers"])
            facts["workers"] = site.workers
        if site.survey is None and site.label in known_data and not changes:
            session.expect_data(site, known_data[site.label])
    left = [{"left_after": state.round} | facts for facts in earlier.values()]
    merged = found | {
        "facts": info["facts"] | found["facts"],
        "fingerprints": known_data | found["fingerprints"],
        "sites": [*found["sites"], *left],
        "changes": recorded,
    }
    if changes:
        folder.propose(state, merged)
    else:
        folder.update_info(**merged)


def _changed_clients(earlier: list[Json], now: list[Json]) -> list[Change]:
    def training(sites: list[Json]) -> dict[int, str]:
        present = (facts for facts in sites if "left_after" not in facts)
        return {facts["index"]: facts["name"] for facts in present if facts["role"] != "test"}

    before, after = training(earlier), training(now)
    return [
        *(Change("clients", f"site {before[n]!r} has left") for n in before if n not in after),
        *(Change("clients", f"site {after[n]!r} has joined") for n in after if n not in before),
    ]
