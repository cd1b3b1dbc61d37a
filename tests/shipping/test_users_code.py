"""Code in a real notebook kernel and in a real script, trained by local worker processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow

# With one weight at 0 and the loss `output.mean()`, one step at rate 1 leaves minus the factor.
HELPERS = """
from pathlib import Path
import torch
FACTOR = 2
def load():
    value = float((Path(__file__).parent / "beside.txt").read_text())
    return torch.utils.data.TensorDataset(torch.full((4, 1), value), torch.zeros(4, 1))
"""
SET_UP = """
import importlib, torch, helpers
from orchestrator import Federation, Site, Training
federation = Federation([Site("here", helpers.load, workers=1)])
def weight():
    objective = lambda output, target: output.mean()
    run = federation.train(Net(), rounds=1, training=Training(lr=1), objective=objective)
    return run.model.weight.item()
CONSTANT = 3
"""
BLOCK = """
class Block(torch.nn.Module):
    def forward(self, x):
        return x * 5 * CONSTANT * helpers.FACTOR
"""
NET = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.block = torch.nn.Parameter(torch.zeros(1)), Block()
    def forward(self, x):
        return self.block(x) * self.weight
"""


@pytest.fixture
def run_cell(project):
    folder = project({"helpers.py": HELPERS, "beside.txt": "1"})
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run_cell(code):
        reply = client.execute(code, user_expressions={"last": "_"}, reply=True, timeout=300)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return reply["content"]["user_expressions"]["last"]["data"]["text/plain"]

    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_cells_train_and_every_edit_reaches_the_same_worker(run_cell, project):
    for cell in (SET_UP, BLOCK, NET):
        run_cell(cell)
    assert run_cell("weight()") == "-30.0"
    run_cell(BLOCK.replace("5", "7"))
    assert run_cell("weight()") == "-42.0"
    assert run_cell("CONSTANT = 1\nweight()") == "-14.0"
    project({"helpers.py": HELPERS.replace("FACTOR = 2", "FACTOR = 10")})
    assert run_cell("importlib.reload(helpers)\nweight()") == "-70.0"


UPGRADE = """
import shutil, sys
from pathlib import Path
for name in ("orchestrator", "endpoint_functions"):
    shutil.copytree(Path(sys.argv[1], name), Path(sys.path[0], name))
from orchestrator.shipping import package_source
package_source()
with Path(sys.path[0], "endpoint_functions", "__init__.py").open("a") as file:
    file.write("# a newer release")
"""


def test_a_script_without_a_main_guard_runs_once_and_outlives_an_upgrade(project, tmp_path):
    """fedspan changes on disk under the running script, so its workers are sent the old source."""
    first, last = "open('starts', 'a').write('x')", "open('result', 'w').write(str(weight()))"
    script = "\n".join([first, UPGRADE, SET_UP, BLOCK, NET, last])
    folder = project({"helpers.py": HELPERS, "beside.txt": "2", "train.py": script})
    command = [sys.executable, folder / "train.py", Path(__file__).parents[2]]
    environment = {**os.environ, "FEDSPAN_WORKSPACE": str(tmp_path / "workspace")}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (tmp_path / "workspace" / "source").is_dir()
    assert json.loads((tmp_path / "result").read_text()) == -60
    assert (tmp_path / "starts").read_text() == "x"
