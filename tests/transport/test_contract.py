"""What every way of reaching a site must do. A new transport is one more entry in `PLACES`.

Globus Compute meets this contract in `tests/hosted`, against the real service or its stand-in.
"""

import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Algorithm, Federation, FedspanError, Learner, Site, Training
from tests.shipping.executors import parsl_executor


def local(request):
    yield {}


def threads(request):
    with ThreadPoolExecutor(1) as executor:
        yield {"executor": executor}


def processes(request):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield {"executor": executor}


def parsl(request):
    with parsl_executor(request.getfixturevalue("tmp_path_factory").mktemp("parsl")) as executor:
        yield {"executor": executor}


def ssh(request):
    yield request.getfixturevalue("lab").place


PLACES = [
    threads,
    pytest.param(local, marks=pytest.mark.slow),
    pytest.param(processes, marks=pytest.mark.slow),
    pytest.param(parsl, marks=pytest.mark.slow),
    pytest.param(ssh, marks=pytest.mark.services),
]


def constant(target, count):
    """A loader, because data never travels to an endpoint."""
    return lambda: TensorDataset(torch.ones(count, 1), torch.full((count, 1), float(target)))


def contract_federation(**place):
    data = [constant(0, 10), constant(1, 30), constant(2, 60)]
    return Federation([Site("there", data, workers=2, **place)])


@pytest.fixture(scope="module", params=PLACES, ids=lambda place: place.__name__)
def federation(request):
    for options in request.param(request):
        with contract_federation(**options) as federation:
            yield federation


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def train(federation, model, **options):
    options.setdefault("training", Training(lr=0.25, batch_size=100))
    return federation.train(model, objective=nn.MSELoss(), **options)


class TestContract:
    def test_rounds_give_the_weighted_mean(self, federation):
        run = train(federation, line(), rounds=2)
        assert run.model.weight.item() == pytest.approx(1.5 * 0.75)
        assert [(record["clients"], record["samples"]) for record in run.history] == [(3, 100)] * 2
        assert run.events == []

    @pytest.mark.slow
    def test_a_model_past_the_size_of_a_request_makes_the_round_trip(self, federation):
        model = line()
        model.register_buffer("ballast", torch.randint(-(2**62), 2**62, (1_400_000,)))

        def loop(model, batches, optimizer):
            model.ballast.bitwise_not_()

        run = train(federation, model, rounds=1, training=Training(loop=loop))
        assert torch.equal(run.model.ballast, ~model.ballast)
        assert 11e6 < run.history[0]["bytes_down"] < 12e6  # once, for three clients and two workers

    def test_client_state_advances_once_a_round(self, federation):
        class Remembering(Learner):
            def train(self, client):
                turns = client.state.get("own", {"turns": torch.zeros(1, 1)})["turns"] + 1
                client.state["own"] = {"turns": turns}
                return {"model": {"weight": turns}}

        algorithm = Algorithm()
        algorithm.learner = Remembering()
        assert train(federation, line(), rounds=2, algorithm=algorithm).model.weight.item() == 2

    def test_an_error_names_the_site_and_brings_its_traceback(self, federation):
        def broken_loop(model, batches, optimizer):
            raise KeyError("planted")

        with pytest.raises(FedspanError, match=r"site 'there'.*KeyError: 'planted'") as caught:
            train(federation, line(), rounds=1, training=Training(loop=broken_loop))
        assert "broken_loop" in caught.value.remote_traceback

    def test_a_killed_worker_is_replaced(self, federation, tmp_path):
        if isinstance(federation.sites[0].executor, ProcessPoolExecutor | ThreadPoolExecutor):
            pytest.skip("the standard library's executors do not outlive a worker")
        folder, name = str(tmp_path), f"died-{uuid.uuid4()}"

        def loop(model, batches, optimizer):
            marker = (
                f"{os.environ.get('FEDSPAN_WORKSPACE', folder)}/{name}"  # a site may be far away
            )
            try:
                os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
                os._exit(9)
            except FileExistsError:
                model.weight.data += 1

        run = train(federation, line(), rounds=1, training=Training(loop=loop))
        assert run.model.weight.item() == 1
        assert [event["kind"] for event in run.events] == ["retry"]
