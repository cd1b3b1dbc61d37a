"""The workload in pfl, by the script of the other benchmark. Its processes share one GPU."""

import functools
import os
import runpy

import torch

from benchmarks.gpu import work
from benchmarks.speed import work as on_cpus

os.environ.update(LOCAL_RANK="0", PFL_PYTORCH_DEVICE=work.DEVICE)
join = functools.partial(torch.distributed.init_process_group, "gloo")
torch.distributed.init_process_group = lambda **_: join()  # NCCL refuses two processes on one GPU
on_cpus.chosen = work.chosen
runpy.run_module("benchmarks.speed.with_pfl")
