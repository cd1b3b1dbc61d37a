"""Globus Auth: client credentials and the pasted-code login. A token is its owner's id."""

import base64
import hashlib
import time
import uuid
from functools import cache

from tests.services.hosted import Refusal

ADDRESS = "http://127.0.0.1:5000"
LOGIN_CODE = "code-from-the-browser"
USER = str(uuid.uuid5(uuid.NAMESPACE_OID, "whoever pastes the code"))


def secret_of(client_id):
    return "secret-" + hashlib.sha256(client_id.encode()).hexdigest()[:32]


def bearer(headers):
    scheme, _, token = headers.get("Authorization", "").partition(" token-")
    if scheme != "Bearer":
        raise Refusal(401, "UNAUTHORIZED", "No valid token")
    return token


def tokens(form, headers):
    if form["grant_type"] == "client_credentials":
        client, _, secret = base64.b64decode(headers["Authorization"][6:]).decode().partition(":")
        if secret != secret_of(client):
            raise Refusal(401, "UNAUTHORIZED", "Basic auth failed")
        return _tokens(client, form["scope"].split())
    if form.get("code") != LOGIN_CODE:
        raise Refusal(400, "invalid_grant", "Invalid code")
    import jwt

    scopes = [
        "openid",
        "urn:globus:auth:scope:auth.globus.org:manage_projects",
        "https://auth.globus.org/scopes/facd7ccc-c5f4-42aa-916b-a0e270e2c2a9/all",
    ]
    claims = {"sub": USER, "aud": form["client_id"], "iss": ADDRESS, "exp": time.time() + 3600}
    return _tokens(USER, scopes, refresh_token="refresh") | {
        "id_token": jwt.encode(claims, _key(), "RS512")
    }


def _tokens(owner, scopes, **extra):
    servers = {
        "auth.globus.org": [scope for scope in scopes if not scope.endswith("/all")],
        "funcx_service": [scope for scope in scopes if scope.endswith("/all")],
    }
    first, *others = [
        {
            "access_token": f"token-{owner}",
            "token_type": "Bearer",
            "expires_in": 172800,
            "scope": " ".join(granted),
            "resource_server": server,
            **extra,
        }
        for server, granted in servers.items()
        if granted
    ]
    return first | {"other_tokens": others}


@cache
def _key():
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, 2048)


def public_keys():
    from jwt.algorithms import RSAAlgorithm

    return {"keys": [RSAAlgorithm.to_jwk(_key().public_key(), as_dict=True)]}


def openid_configuration():
    return {
        "issuer": ADDRESS,
        "jwks_uri": f"{ADDRESS}/jwk.json",
        "id_token_signing_alg_values_supported": ["RS512"],
    }
