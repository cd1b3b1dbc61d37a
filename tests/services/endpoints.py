"""Real globus-compute-endpoint processes, made as users make them: `fedspan endpoint register`."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.services.machine import wait_for
from tests.services.service import credentials

FEDSPAN = Path(sys.executable).with_name("fedspan")


class Endpoint:
    """A site with a home folder of its own. It has one worker with one thread unless told."""

    def __init__(self, service, name, owner="default"):
        self.service, self.name, self.id = service, name, None
        self.home = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=service.folder))
        self.workspace = self.home / "fedspan/workspace"
        self.folder = self.home / "globus" / name
        client_id, secret = credentials(owner)
        self.environment = {
            "FEDSPAN_HOME": str(self.home / "fedspan"),
            "GLOBUS_COMPUTE_USER_DIR": str(self.folder.parent),
            "GLOBUS_COMPUTE_CLIENT_ID": client_id,
            "GLOBUS_COMPUTE_CLIENT_SECRET": secret,
        }

    def fedspan(self, *arguments, input="", check=True):
        """Run the command at this site."""
        done = subprocess.run(
            [FEDSPAN, *map(str, arguments)],
            env=os.environ | self.environment,
            cwd=self.home,
            input=input,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def register(self, *options, input=""):
        done = self.fedspan("endpoint", "register", self.name, "--cores", 1, *options, input=input)
        record = self.home / f"fedspan/endpoints/{self.name}.json"
        self.id = json.loads(record.read_text())["id"]
        self._wait_until("online")
        return done

    def start(self):
        self.fedspan("endpoint", "start", self.name)
        self._wait_until("online")

    def stop(self):
        self.fedspan("endpoint", "stop", self.name)

    def _wait_until(self, status):
        wait_for(lambda: self.service.status(self.id) == status, f"{self.name} to be {status}")


@contextmanager
def started_endpoints(service, *names, options=(), owner="default"):
    """One online endpoint for each name. `options` are flags of `fedspan endpoint register`."""
    endpoints = [Endpoint(service, name, owner) for name in names]
    with ThreadPoolExecutor(len(endpoints)) as pool:
        try:
            list(pool.map(lambda endpoint: endpoint.register(*options), endpoints))
            yield endpoints
        finally:
            list(pool.map(Endpoint.stop, [endpoint for endpoint in endpoints if endpoint.id]))
