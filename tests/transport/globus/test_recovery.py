"""Runs over real endpoints finish, with the right weights, whatever stops under them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from orchestrator import Federation, FedspanError, Site, Training
from tests.services import started_endpoints, wait_for
from tests.services.slurm import PARTITION, slurm_says
from tests.transport.globus.jobs import HeldLoop, Samples, after_one_step, linear

pytestmark = [pytest.mark.services, pytest.mark.slow]


@contextmanager
def mid_task(endpoint, folder):
    """The block runs while the endpoint holds a training task. Afterwards the run must finish."""
    loop, samples = HeldLoop(folder), Samples(0)
    with (
        ThreadPoolExecutor(1) as pool,
        Federation([Site("site", samples, endpoint=endpoint.id)]) as federation,
    ):
        training = Training(lr=0.1, loop=loop)
        run = pool.submit(
            federation.train, linear(), rounds=1, training=training, out=folder / "run"
        )
        try:
            wait_for(lambda: loop.attempts() or (run.done() and run.result()), "the task to start")
            yield loop
        finally:
            loop.release()
        weights = run.result(240).model.state_dict()
    torch.testing.assert_close(dict(weights), after_one_step(samples, 0.1))


def test_a_killed_worker(endpoints, service, tmp_path):
    with mid_task(endpoints[0], tmp_path) as loop:
        os.kill(int(loop.attempts()[0][0]), signal.SIGKILL)
    assert len(loop.attempts()) == 2


def test_an_endpoint_stopped_mid_task(endpoints, service, tmp_path):
    with mid_task(endpoints[1], tmp_path) as loop:
        try:
            endpoints[1].stop()
            with pytest.raises(ProcessLookupError):
                wait_for(lambda: os.kill(int(loop.attempts()[0][0]), 0), "its worker to end", 20)
            wait_for(lambda: service.traffic()["offline_refusals"], "a refused retry")
        finally:
            endpoints[1].start()
    assert len(loop.attempts()) == 2


def test_rabbitmq_restarted(endpoints, service, tmp_path):
    with mid_task(endpoints[0], tmp_path) as loop:
        service.stop_rabbitmq()
        loop.release()
        service.start_rabbitmq()
    assert len(loop.attempts()) == 1


def test_slurm_refuses_a_wrong_partition_then_runs_and_loses_a_job(slurm, service, tmp_path):
    options = ["--scheduler", "slurm", "--interface", "lo", "--partition", "gpuu"]
    with started_endpoints(service, "cluster", options=options) as (cluster,):
        with (
            Federation([Site("cluster", Samples(0), endpoint=cluster.id)]) as federation,
            pytest.raises(
                FedspanError, match=r"(?s)cluster.*refused the job.*specified: gpuu"
            ) as error,
        ):
            federation.train(linear(), rounds=1, out=tmp_path / "refused")
        assert "were lost" not in str(error.value)  # as it would be after retries

        cluster.register("--partition", PARTITION)
        cluster.notice_lost_jobs_sooner()
        with mid_task(cluster, tmp_path) as loop:
            job = loop.attempts()[0][1]
            assert slurm_says("squeue", "--noheader", "--format=%i %T %C") == f"{job} RUNNING 1"
            slurm_says("scancel", job)
            wait_for(lambda: not slurm_says("squeue", "--noheader", "--job", job), "the job to end")
        assert int(loop.attempts()[1][1]) > int(job)
    wait_for(lambda: not slurm_says("squeue", "--noheader"), "stop to end the job", 30)
