"""Locked sites in this process: the real gate and records, with a stand-in for the service."""

import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from typer.testing import CliRunner

from endpoint_functions.code import user_modules
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.keys import read_key
from endpoint_functions.data import Data, loading
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.survey import schema
from endpoint_functions.locked import audit
from endpoint_functions.locked.approvals import all_approvals, read_profile
from endpoint_functions.locked.gate import Gate
from endpoint_functions.objectives import as_objective
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.file import read_study
from endpoint_functions.train.limits import Limits
from endpoint_functions.wire import sealing
from orchestrator.cli import app
from orchestrator.endpoints import locked_folder
from orchestrator.endpoints.records import find
from orchestrator.endpoints.registration import lock_account
from orchestrator.support.home import researcher_key
from tests.cli.commands import write


def fedspan(*arguments):
    """What the command prints. Its error is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise FedspanError(result.output)
    return result.stdout


def write_patients(path, rows, seed):
    random = np.random.default_rng(seed)
    age, chol = random.normal(55, 9, rows).round(), random.normal(240, 40, rows).round()
    pain = random.choice(["none", "typical", "other"], rows)
    ill = (age - 55) / 9 + (pain == "typical") + random.normal(0, 0.7, rows) > 0.3
    lines = [f"{a:g},{c:g},{p},{int(i)}" for a, c, p, i in zip(age, chol, pain, ill, strict=True)]
    return write(path, "\n".join(["age,chol,pain,disease", *lines, ""])).absolute()


@contextmanager
def _own_imports(modules):
    """The command has a process of its own, and must not change what the researcher imports."""
    before = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    finder = user_modules._Finder()
    try:
        with patch.object(user_modules, "_finder", finder):
            yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(before)


class Clinic:
    """A locked site with a table of patients. It is also the channel that reaches it."""

    def __init__(self, name, rows=None, seed=0):
        """Without `rows`, it is one that is registered and has its table."""
        self.name, self.workspace = name, Path(f"{name}-workspace").absolute()
        self.data = Path(f"{name}.csv").absolute()
        if rows:
            lock_account(name, str(uuid.uuid4()), str(self.workspace))
            write_patients(self.data, rows, seed)
        record, self.folder = find(name), locked_folder(name)
        self.address, self.key = str(record.address), record.public_key
        self.traffic = []
        """Each request and its answer, as the service has them."""
        self.service = lambda envelope: self.answer(envelope)
        self._worker = ThreadPoolExecutor(1)

    def answer(self, envelope):
        answer = json.loads(json.dumps(Gate(self.folder).answer(json.loads(json.dumps(envelope)))))
        self.traffic.append((envelope, answer))
        return answer

    def call(self, envelope):
        return self._worker.submit(self.service, envelope)

    def close(self):
        pass

    def approve(self, study="heart.study", *flags):
        """With the waiver, if the study needs one."""
        terms = read_study(Path(study))
        flags += () if terms.privacy else ("--without-privacy",)
        arguments = ["--endpoint", self.name, "--data", self.data, "--yes", *flags]
        with _own_imports(terms.modules):
            return fedspan("study", "approve", study, *arguments)

    def lower_floors(self, **floors):
        write(self.folder / "floors.toml", "\n".join(f"{k} = {v}" for k, v in floors.items()))

    @property
    def profile(self):
        return read_profile(self.folder, all_approvals(self.folder)[-1].profile)

    def samples(self, part):
        """How many of its table's rows fall into that part, as an open site divides them."""
        own = Data(self.data, label="disease")
        loading.forget()
        return len(getattr(loading.opened(own, as_objective("classification")).parts(own), part))

    @property
    def log(self):
        return audit.read(self.folder).entries

    @property
    def refusals(self):
        return [entry["refused"] for entry in self.log if entry.get("refused")]

    def opened(self, envelope, answer):
        """A request and its answer, as the researcher has them."""
        key, sealed = researcher_key(), envelope["sealed"]
        request = sealing.authenticate(sealed, sealing.key_for(key, self.key, "to site"))
        back = sealing.key_for(key, self.key, "to researcher")
        reply = sealing.authenticate(answer["sealed"], back, sealing.hash_of(sealed))
        return sealing.read_frame(request), sealing.read_frame(reply)

    @property
    def messages(self):
        return [self.opened(*pair) for pair in self.traffic if "sealed" in pair[1]]

    def send(self, message):
        """Whatever the researcher likes, properly sealed. The answer comes back open."""
        key = researcher_key()
        sealed = sealing.seal(message, sealing.key_for(key, self.key, "to site"))
        envelope = {"protocol": sealing.PROTOCOL, "from": key.public, "sealed": sealed}
        return self.opened_answer(envelope, self.answer(envelope))

    def opened_answer(self, envelope, answer):
        back = sealing.key_for(researcher_key(), self.key, "to researcher")
        context = sealing.hash_of(envelope["sealed"])
        return sealing.read_frame(sealing.authenticate(answer["sealed"], back, context))

    def ask(self, request, study="heart.study", **header):
        code, now = read_study(Path(study)).code, time.time_ns()
        message = {"study": code, "launch": now, "expires": time.time() + 60, "request": request}
        return self.send(message | header)


@contextmanager
def stepping_as(clinics):
    """Open sites on these clinics' files scale and step as the clinics do, so that runs compare."""

    def clinic_of(clients):
        return next(one for one in clinics if str(one.data) == str(recipe_of(clients[0]).source))

    def limits(worker):
        clinic = clinic_of(worker.site.clients)
        key = read_key(clinic.folder / "key.pem")
        return Limits(20, None, key.agree(key.public, b"shuffle"), clinic.profile.sizes["train"])

    def survey(clients, objective, usual=schema.survey, **options):
        shown = clinic_of(clients).profile.answers["survey"]["summary"]
        return usual(clients, objective, **options) | {"summary": shown}

    with patch.object(Worker, "limits", property(limits)), patch.object(schema, "survey", survey):
        yield


def write_experiment(clinics, text='model = "logistic"', data='label = "disease"', site=""):
    sites = [
        f'[[sites]]\nname = "{one.name}"\nendpoint = "{one.address}"\ndata = {{ {data} }}\n{site}'
        for one in clinics
    ]
    return write("heart.toml", "\n".join([text, *sites]))


def agree_on(clinics, *experiment, **options):
    """Write a study and have every site approve it. Returns its code."""
    code = fedspan("study", "write", write_experiment(clinics, *experiment, **options)).strip()
    for clinic in clinics:
        clinic.approve()
    return code
