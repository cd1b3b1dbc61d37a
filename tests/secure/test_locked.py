"""The secure sum at locked sites, which take their peers from the study."""

import copy
import shutil
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
import pytest
import torch

from orchestrator import Data, Federation, FedspanError
from orchestrator.algorithms import Scaffold
from orchestrator.training.round import OpenRound
from tests.describe.tables import row
from tests.helpers import site, train
from tests.locked.clinics import agree_on, stepping_as
from tests.locked.conftest import open_clinics  # noqa: F401
from tests.locked.test_limits import add_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def clinics(open_clinics):  # noqa: F811
    three = open_clinics(300, 200, 120)
    agree_on(three, 'model = "logistic"\nsecure_sum = true\nstudy = { min_count = 10 }')
    return three


def locked_run(**options):
    with Federation.from_study("heart.study") as federation:
        return federation.train("logistic", **{"rounds": 1, "secure_sum": True, **options})


def training_requests(clinic):
    requests = (message["request"] for message, _ in clinic.messages)
    return [request for request in requests if request.get("task", {}).get("kind") == "train"]


def test_they_train_check_and_describe_as_open_sites_do(clinics):
    sites = [site(one.name, Data(one.data, label="disease")) for one in clinics]
    with stepping_as(clinics):
        plain = train(sites, "logistic", rounds=2)
    locked = locked_run(rounds=2)
    torch.testing.assert_close(
        locked.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-6
    )
    assert locked.history[-1]["test_accuracy"] == plain.history[-1]["test_accuracy"]
    assert min(map(min, plain.history[-1]["test_confusion"])) < 10
    assert not locked.history[-1].keys() & {"test_confusion", "test_calibration"}
    with Federation.from_study("heart.study") as federation:
        assert federation.check("logistic", secure_sum=True).ok
        description = federation.describe(min_count=1, secure_sum=True)
    assert row(description, None, "age")["mean"] == pytest.approx(
        pd.concat(pd.read_csv(one.data) for one in clinics).age.mean(), abs=0.05
    )
    assert min(one["count"] for one in row(description, "east", "age")["histogram"]) >= 10
    assert [one.refusals for one in clinics] == [[], [], []]


def test_they_refuse_a_run_without_it_without_a_peer_or_with_unlike_training(clinics):
    with pytest.raises(FedspanError, match="secure_sum"):
        locked_run(secure_sum=False)
    with Federation.from_study("heart.study") as federation:
        first, *others = federation.sites
    with pytest.raises(FedspanError, match="all the training sites of its study"):
        train(others, "logistic", secure_sum=True)
    first.training = {"lr": 0.5}
    with pytest.raises(FedspanError, match=r"differ in training\.lr"):
        train([first, *others], "logistic", secure_sum=True)
    assert [training_requests(one) for one in clinics] == [[], [], []]


def test_the_record_of_masks_outlasts_the_workspace(clinics):
    locked_run()
    north = clinics[0]
    requests = [message["request"] for message, _ in north.messages]

    def round_1_again(launch):
        shutil.rmtree(north.workspace)
        for request in copy.deepcopy(requests):
            task = request.get("task", {})
            if task:
                task["launch"] = launch
                task["setup"].pop("fingerprints", None)
            answer = north.ask(request)
            if task.get("kind") == "train":
                break
        return answer["reply"]

    assert len(round_1_again("same")["blobs"]) == 1
    add_rows(north, *[f"50,{200 + n},none,1" for n in range(5)])
    north.approve()
    refused = round_1_again("other")
    assert (refused["blobs"], refused["masks_used"]) == ([], True)


@pytest.mark.parametrize("state", ["none", "older"])
def test_masks_do_not_cancel_if_one_site_builds_on_another_state(open_clinics, state):  # noqa: F811
    """Two sums that differ only in that would differ by the site's own gradient."""
    clinics = open_clinics(300, 200, 120)
    agree_on(clinics, 'model = "logistic"\nsecure_sum = true\nalgorithm = "Scaffold"')
    assign, written = OpenRound.assign, {}

    def singling_out(self, client, *more, **options):
        usual = assign(self, client, *more, **options)
        if client == 0 and usual.state:
            first = written.setdefault("state", usual.state)
            return replace(usual, state=first if state == "older" else None)
        return usual

    assert len(locked_run(algorithm=Scaffold(), rounds=3).history) == 3
    with patch.object(OpenRound, "assign", singling_out):  # noqa: SIM117
        with pytest.raises(FedspanError, match="the masks did not cancel"):
            locked_run(algorithm=Scaffold(), rounds=3, evaluate_every=None)
