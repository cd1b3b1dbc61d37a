"""Logging in to Globus, and the access tokens that follow from it."""

import globus_sdk
from globus_sdk.authorizers import GlobusAuthorizer
from globus_sdk.scopes import AuthScopes, ComputeScopes
from globus_sdk.token_storage import MemoryTokenStorage

from endpoint_functions.common.errors import FedspanError
from orchestrator.service.errors import request_failure
from orchestrator.service.identities import Credentials
from orchestrator.service.policies import logins

# globus-compute-endpoint shares the saved login, and asks for a new one if it lacks these.
_ENDPOINT_SCOPES = {AuthScopes.resource_server: [AuthScopes.openid, AuthScopes.manage_projects]}


def authorizer_for(credentials: Credentials | None) -> GlobusAuthorizer:
    """Never prompts, as it runs on a background thread. None stands for the user's own login."""
    app = _app(credentials)
    if credentials is None and app.login_required():
        raise FedspanError(
            "you are not logged in to Globus. Run `fedspan login`, or save the site's client "
            "credentials with `fedspan login NAME` and pass Site(identity=NAME)"
        )
    return app.get_authorizer(ComputeScopes.resource_server)


def log_in(credentials: Credentials | None) -> None:
    """Prove client credentials, or take the user through the pasted-code login."""
    try:
        with _app(credentials) as app:
            if credentials:
                app.login(force=True)
            else:
                app.add_scope_requirements(_ENDPOINT_SCOPES)
                for parameters in logins():
                    app.login(auth_params=parameters, force=True)
    except (EOFError, globus_sdk.GlobusError) as error:
        if credentials is None and not isinstance(error, globus_sdk.NetworkError):
            raise FedspanError(
                "the Globus login did not finish. Run `fedspan login` in a terminal, "
                "and paste the code that the page shows"
            ) from None
        raise request_failure(error, "", "these client credentials") from None


def _app(credentials: Credentials | None) -> globus_sdk.GlobusApp:
    if credentials is None:
        from globus_compute_sdk import Client  # slow to import

        # This app keeps its tokens where the endpoint and the user's other programs look.
        own = Client(do_version_check=False).app
        assert own is not None
        return own
    return globus_sdk.ClientApp(
        "fedspan",
        client_id=credentials.client_id,
        client_secret=credentials.secret,
        scope_requirements={ComputeScopes.resource_server: ComputeScopes.all},
        config=globus_sdk.GlobusAppConfig(token_storage=MemoryTokenStorage()),
    )
