"""`Federation.call`."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire import results
from orchestrator import Federation, FedspanError, Site
from tests.helpers import site


def call(function, *args, sites=None, **options):
    with Federation(sites or [site("a", "/nowhere")]) as federation:
        return federation.call(function, *args, **options)


def test_it_runs_once_at_each_site_and_opens_no_data():
    def work(step):
        with Path("calls").open("a") as file:
            file.write("x")
        return threading.current_thread().name[0] * step

    names = ["b", "a"]
    sites = [
        site(name, [lambda: 1 / 0, "/nowhere"], executor=ThreadPoolExecutor(2, name), workers=2)
        for name in names
    ]
    with Federation(sites) as federation:
        assert list(federation.call(work, 2).items()) == [("b", "bb"), ("a", "aa")]
        assert Path("calls").read_text() == "xx"
        federation.call(work, 2)
    assert Path("calls").read_text() == "xxxx"


def test_values_come_back_as_they_were():
    plain = {"a": [1, 2.5, None, True, "é\ud800"], 3: (1, ("tensor", "0")), (1, 2): 10**30}
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor(1, dtype=torch.bfloat16), torch.ones(0)]
    arrays = [np.arange(6, dtype=">i2")[::-2], np.array(True), np.ones((2, 0)), np.array([1j])]
    value = plain, tensors, arrays, [np.float32(0.5), np.int64(3), float("inf")]
    found = call(lambda: value)["a"]
    assert found[0] == plain and found[3] == [0.5, 3, float("inf")]
    torch.testing.assert_close(found[1], tensors, rtol=0, atol=0)
    for ours, theirs in zip(found[2], arrays, strict=True):
        assert (ours.shape, ours.dtype.name) == (theirs.shape, theirs.dtype.name)
        assert (ours == theirs).all()


@pytest.mark.slow
def test_large_arguments_and_results_travel_in_chunks():
    sizes = []

    class Measured(ThreadPoolExecutor):
        def submit(self, function, request):
            future = super().submit(function, request)
            sizes.extend(len(pickle.dumps(part)) for part in (request, future.result()))
            return future

    values = torch.rand(3_000_000)
    sites = [site("a", "digits", executor=Measured(1))]
    found = call(lambda x: (x + 1, "y" * 11_000_000), values, sites=sites)["a"]
    assert torch.equal(found[0], values + 1) and len(found[1]) == 11_000_000
    assert max(sizes) < 10_000_000


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"x": [Trap()]}, "holds a Trap"),
        (lambda: np.array([Trap()]), "NumPy array of object"),
        (lambda: {1, 2}, "holds a set"),
        (lambda: torch.eye(2).to_sparse(), "not dense"),
    ],
)
def test_other_results_are_refused_at_the_site(make, words):
    with pytest.raises(FedspanError, match=f"site 'a'.*{words}"):
        call(make)
    assert not Path("unpickled").exists()


def test_a_result_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES", 10_000)
    assert len(call(torch.zeros, 2000)["a"]) == 2000
    with pytest.raises(FedspanError, match="the limit is 10,000"):
        call(torch.zeros, 2500)


@pytest.mark.parametrize(
    "outline",
    [b"{", b'{"a":1}', b'{"tensor":"1"}', b'[{"tensor":"0"},{"tensor":"0"}]', b"[" * 10**5],
    ids=range(5),
)
def test_a_malformed_result_is_refused(outline):
    with pytest.raises(BadReplyError):
        results.from_tensors({"outline": torch.tensor([*outline]).byte(), "0": torch.ones(1)})


def test_an_error_names_its_site_and_line():
    def work():
        return 1 / (threading.current_thread().name[0] == "a")

    sites = [site(name, "digits", executor=ThreadPoolExecutor(1, name)) for name in "ab"]
    with pytest.raises(FedspanError, match="site 'b': ZeroDivisionError") as caught:
        call(work, sites=sites)
    assert "site 'a'" not in str(caught.value) and "in work" in caught.value.remote_traceback


def test_a_site_that_misses_the_deadline_is_named():
    busy, done = ThreadPoolExecutor(1), threading.Event()
    busy.submit(done.wait, 60)
    try:
        with pytest.raises(FedspanError, match=r"site 'a' did not answer within 0\.3 s.*deadline="):
            call(int, sites=[site("a", "digits", executor=busy)], deadline=0.3)
    finally:
        done.set()


def test_what_is_no_function_is_refused():
    with pytest.raises(FedspanError, match="needs a function"):
        call(3)


@pytest.mark.slow
def test_a_module_of_the_users_reaches_another_process(monkeypatch):
    Path("mine.py").write_text("import os\ndef where(n): return os.getpid(), n + 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    import mine

    process, number = call(mine.where, 1, sites=[Site("a", "digits", workers=1)])["a"]
    assert process != os.getpid() and number == 2
