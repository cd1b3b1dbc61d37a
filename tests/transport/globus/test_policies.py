"""Endpoints' requirements of a login add up."""

from globus_sdk.gare import GARE

from orchestrator.service.policies import logins, policy_failure


def test_one_login_asks_for_what_each_endpoint_last_required(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_HOME", str(tmp_path))
    refusals = [
        ("north", {"session_required_policies": ["withdrawn"]}),
        ("south", {"session_required_policies": ["b"], "session_required_mfa": True}),
        ("north", {"session_required_policies": ["a"], "session_required_mfa": False}),
    ]
    for endpoint, parameters in refusals:
        policy_failure([GARE("AuthorizationRequired", parameters)], endpoint, None)
    [login] = logins()
    assert login.to_dict() == {
        "session_required_policies": ["a", "b"],
        "session_required_mfa": True,
    }


def test_what_globus_cannot_join_gets_a_login_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_HOME", str(tmp_path))
    assert [login.to_dict() for login in logins()] == [{}]
    asked = [
        {"session_required_single_domain": ["north.example"]},
        {"session_required_single_domain": ["south.example"]},
        {"session_required_identities": ["someone"]},
        {"session_required_policies": ["a"], "required_scopes": ["more"]},
    ]
    for number, parameters in enumerate([*asked, asked[0]]):
        policy_failure([GARE("AuthorizationRequired", parameters)], f"e{number}", None)
    expected = [parameters | {"required_scopes": ["more"]} for parameters in asked]
    assert [login.to_dict() for login in logins()] == expected
