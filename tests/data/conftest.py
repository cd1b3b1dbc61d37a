import socket

import pytest


@pytest.fixture
def offline(monkeypatch):
    """No name resolves. The list holds the hosts that were asked for."""
    asked = []

    def refuse(host, *arguments, **options):
        asked.append(host)
        raise socket.gaierror("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return asked
