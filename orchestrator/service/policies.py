"""What endpoints require of a login, such as a second factor, kept for `fedspan login`.

A run learns of a requirement on a background thread, where it cannot ask the user to log in.
"""

import time
from dataclasses import dataclass
from typing import Any

from globus_sdk.gare import GARE, GlobusAuthorizationParameters

from endpoint_functions.common.errors import FedspanError
from orchestrator.service.errors import quote
from orchestrator.service.identities import Credentials
from orchestrator.support.home import NamedFiles

_CUMULATIVE = ("session_required_identities", "session_required_policies", "required_scopes")
_ALONE = ("session_required_single_domain", "session_required_identities")


@dataclass(frozen=True)
class Requirement:
    endpoint: str
    parameters: dict[str, Any]  # of Globus Auth's login page
    asked_at: float


POLICIES = NamedFiles(
    "policies", "endpoint's policy", "The endpoint will ask for it again", Requirement
)


def policy_failure(
    refusals: list[GARE], endpoint: str, credentials: Credentials | None
) -> FedspanError:
    """Save what the endpoint asks for, and return the error that tells the user how to meet it."""
    parameters = _merged([refusal.authorization_parameters.to_dict() for refusal in refusals])
    reason = parameters.get("session_message") or refusals[0].extra.get("reason")
    problem = (
        f"endpoint {endpoint} requires a login that meets its policy "
        f"({quote(str(reason or refusals[0].code))})"
    )
    if credentials:
        return FedspanError(
            f"{problem}, which the client {credentials.client_id} does not. Use your own login "
            "for this site, or ask its administrators to admit the client"
        )
    fields = {"endpoint": endpoint, "parameters": parameters, "asked_at": time.time()}
    POLICIES.write(f"endpoint-{endpoint}", fields)
    return FedspanError(
        f"{problem}. Run `fedspan login`, which now asks for that, and then run or resume again"
    )


def saved_requirements() -> list[Requirement]:
    """Oldest first. They stay after a login, so that meeting one never undoes another."""
    return sorted(map(POLICIES.read, POLICIES.names()), key=lambda saved: saved.asked_at)


def logins() -> list[GlobusAuthorizationParameters]:
    """Globus can join policies and scopes, but each set of domains or identities needs a login."""
    groups: dict[str, list[dict[str, Any]]] = {}
    saved = [requirement.parameters for requirement in saved_requirements()]
    for parameters in saved:
        key = repr([sorted(parameters.get(name) or ()) for name in _ALONE])
        groups.setdefault(key, []).append(parameters)
    # Each login replaces the tokens of the last, so all ask for every scope.
    scopes = [{"required_scopes": parameters.get("required_scopes")} for parameters in saved]
    return [
        GlobusAuthorizationParameters.from_dict(_merged(group + scopes))
        for group in list(groups.values()) or [[]]
    ]


def _merged(requirements: list[dict[str, Any]]) -> dict[str, Any]:
    """Lists that must all be met add up. For the other parameters, the last one set counts."""
    merged: dict[str, Any] = {}
    for parameters in requirements:
        for name, value in parameters.items():
            if value and name in _CUMULATIVE:
                merged[name] = sorted({*merged.get(name, []), *value})
            elif value:
                merged[name] = value
    return merged
