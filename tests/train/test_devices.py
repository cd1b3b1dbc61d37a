"""Nothing stays behind on the CPU. `lazy` guards that everywhere, and `cuda` where there is one."""

import collections
import dataclasses
import functools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from endpoint_functions.common import device as devices
from endpoint_functions.common.capabilities import CAPABILITIES
from endpoint_functions.common.device import choose_device, describe_device, to_device
from orchestrator import Federation, FedspanError, Objective, Training, algorithms
from tests.helpers import site
from tests.shipping.cases import assert_weights, plain_fedavg, points

PARTS = [points(12, seed=1), points(6, seed=2)]
WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
WHOLE = Training(lr=0.1, batch_size=100, epochs=2)

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


def network():
    """Its BatchNorm has no running statistics, because torch does not update them on `lazy`."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    return nn.Sequential(nn.Linear(4, 4, bias=False), norm, nn.Linear(4, 3))


def train(device, model=None, parts=PARTS, training=WHOLE, **options):
    """One site on `device`, and one on the CPU."""
    sites = [site("a", parts[0], device=device), site("b", parts[1], device="cpu")]
    with Federation(sites) as federation:
        return federation.train(model or network(), rounds=2, training=training, **options)


def test_the_guard_notices_a_tensor_left_behind(other_device):
    with pytest.raises(RuntimeError):
        nn.Linear(2, 2)(torch.ones(1, 2, device=other_device)).sum().item()


def test_nested_batches_move_and_keep_their_form(other_device):
    one = torch.ones(2)
    packed = nn.utils.rnn.pack_sequence([one, one])
    batch = {
        "pair": Pair([one, 3], (one, "text")),
        "record": Record(one, "r"),
        "ordered": collections.OrderedDict(a=one),
        "fixed": types.MappingProxyType({"a": one}),
        "packed": packed,
    }
    moved = to_device(batch, torch.device(other_device))
    tensors = [moved["pair"].left[0], moved["pair"].right[0], moved["record"].values]
    tensors += [moved["ordered"]["a"], moved["fixed"]["a"], moved["packed"].data]
    assert {tensor.device.type for tensor in tensors} == {other_device}
    assert moved["packed"].batch_sizes.is_cpu
    assert (moved["pair"].left[1], moved["pair"].right[1], moved["record"].name) == (3, "text", "r")
    assert batch["record"].values is batch["ordered"]["a"] is one


@pytest.mark.slow
def test_model_class_weights_and_optimizer_state_follow_the_device(other_device):
    training = dataclasses.replace(WHOLE, optimizer="adam", lr=0.01)
    parts = [(part, part) for part in PARTS]
    run = train(other_device, None, parts, training, objective=nn.CrossEntropyLoss(WEIGHTS))
    loss = functools.partial(F.cross_entropy, weight=WEIGHTS)
    expected = plain_fedavg(
        network(), PARTS, rounds=2, lr=0.01, steps=2, loss=loss, optimizer=torch.optim.Adam
    )
    assert_weights(run.model, expected, tolerance=1e-4)
    reported = {each["site"]: each["device"] for each in run.history[-1]["sites"]}
    assert reported == {"a": f"{other_device}:0", "b": "cpu"}


def weighted_loss(output, target):
    return F.cross_entropy(output, target, weight=WEIGHTS)


@pytest.mark.slow
def test_class_weights_that_a_loss_function_holds_follow_the_device(other_device):
    expected = plain_fedavg(network(), PARTS, rounds=2, lr=0.1, steps=2, loss=weighted_loss)
    for objective in (weighted_loss, functools.partial(F.cross_entropy, weight=WEIGHTS)):
        assert_weights(train(other_device, objective=objective).model, expected, tolerance=1e-4)


@pytest.mark.slow
def test_any_operation_of_a_loss_function_may_use_a_cpu_tensor(other_device):
    def loss(output, target):
        return F.cross_entropy(WEIGHTS * output + torch.tensor([0.0, 1.0, 2.0]), target)

    expected = plain_fedavg(network(), PARTS, rounds=2, lr=0.1, steps=2, loss=loss)
    assert_weights(train(other_device, objective=loss).model, expected, tolerance=1e-4)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.tensor(0))
        self.scale = torch.tensor([1.0, 2.0, 3.0, 4.0])  # its author forgot register_buffer

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs * self.scale)


def test_buffers_and_tensors_that_were_not_registered_follow_the_model(other_device):
    model = Scaled()
    expected = plain_fedavg(model, PARTS, rounds=2, lr=0.1, steps=2)
    assert_weights(train(other_device, model).model, expected, tolerance=1e-4)


@pytest.mark.slow
def test_tied_weights_stay_tied_on_the_device(other_device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    expected = plain_fedavg(model, PARTS, rounds=2, lr=0.1, steps=2)
    assert_weights(train(other_device, model).model, expected, tolerance=1e-4)


class Halves(torch.utils.data.Dataset):
    def __init__(self, plain):
        self.plain = plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        inputs, label = self.plain[index]
        return {"halves": Pair(inputs[:2], [inputs[2:]]), "label": label, "id": f"case {index}"}


class OfHalves(Objective):
    def loss(self, model, batch):
        inputs = torch.cat([batch["halves"].left, *batch["halves"].right], dim=1)
        return F.cross_entropy(model(inputs), batch["label"])


@pytest.mark.slow
def test_nested_batches_reach_the_device_in_a_run(other_device):
    parts = [(Halves(part), Halves(part)) for part in PARTS]
    run = train(other_device, parts=parts, objective=OfHalves())
    assert_weights(run.model, plain_fedavg(network(), PARTS, 2, lr=0.1, steps=2), tolerance=1e-4)


@pytest.mark.parametrize(
    "name",
    ["FedProx", "Scaffold", "FedNova", "FedBN", "FedSGD", "QFedAvg", "Ditto", "CoBo", "LOSP"],
)
@pytest.mark.slow
def test_an_algorithm_gives_the_same_on_mixed_devices(other_device, name):
    def weights(device):
        algorithm = getattr(algorithms, name)(**({"mu": 0.5} if name == "FedProx" else {}))
        run = train(device, algorithm=algorithm, objective=weighted_loss)
        return [model.state_dict() for model in (run.model, *run.models.values())]

    torch.testing.assert_close(weights(other_device), weights("cpu"), atol=1e-4, rtol=1e-4)


class NoDoublesOnTheDevice(TorchFunctionMode):
    """As on MPS."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_cpu and result.dtype == torch.float64:
            raise TypeError("the device has no float64")
        return result


@pytest.mark.parametrize(
    ("name", "compression"), [("FedAvg", None), ("Scaffold", "int8"), ("LOSP", None)]
)
def test_a_device_without_float64_averages_counters(other_device, name, compression):
    executor = ThreadPoolExecutor(1, initializer=NoDoublesOnTheDevice().__enter__)
    clients = [(part, part) for part in PARTS]
    with Federation([site("a", clients, device=other_device, executor=executor)]) as federation:
        run = federation.train(
            Scaled(),
            rounds=1,
            training=Training(batch_size=2),
            algorithm=getattr(algorithms, name)(),
            compression=compression,
        )
    assert run.model.calls == (6 * 12 + 3 * 6) / 18  # each client's steps, weighted by its samples
    assert not run.events


def test_a_gpu_is_selected_named_seeded_measured_and_freed_through_its_module(monkeypatch):
    """`lazy` is lent a module whose functions have the signatures of `torch.cuda`'s."""
    names = ["set_device", "get_device_name", "manual_seed", "empty_cache"]
    names += ["reset_peak_memory_stats", "max_memory_allocated", "get_device_properties"]
    functions = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    functions["get_device_name"].return_value = "A100"
    functions["max_memory_allocated"].return_value = 1234
    functions["get_device_properties"].return_value.total_memory = 80 * 10**9
    monkeypatch.setattr(torch, "lazy", types.SimpleNamespace(**functions), raising=False)
    monkeypatch.setitem(
        CAPABILITIES, "lazy", dataclasses.replace(CAPABILITIES["lazy"], gpu_module=True)
    )
    with Federation([site("a", PARTS[0], device="lazy")]) as federation:
        assert "1.2 kB" in str(federation.check(network()))
    assert [name for name in names if not functions[name].called] == []
    functions["set_device"].assert_called_with(torch.device("lazy:0"))


def test_mixed_precision_on_a_device_that_has_none_is_refused():
    with pytest.raises(FedspanError, match="lazy has no mixed precision"):
        train("lazy", training=Training(precision="bf16"))


@pytest.mark.parametrize(
    ("wanted", "message"), [("gpu", "not a device"), ("cuda:99", "cannot be used here")]
)
def test_a_device_that_is_not_there_is_refused_with_the_sites_name(wanted, message):
    with pytest.raises(FedspanError, match=f"(?s)'a'.*{message}"):
        train(wanted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_allocated_gpu_that_torch_cannot_use_is_a_problem(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe_device(None)["problem"] is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "was given a GPU" in describe_device(None)["problem"]
    assert describe_device("cpu")["problem"] is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_worker_that_falls_back_to_the_cpu_says_so_in_the_run(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(devices, "_has_amd_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    (said,) = {event["message"] for event in train(None).events}
    for part in ("'a'", "computes on the CPU", "ROCR_VISIBLE_DEVICES=3", "rocm-smi"):
        assert part in said


def test_slots_take_the_gpus_in_turn_and_a_broken_one_gives_way_to_the_cpu(monkeypatch):
    """The machine's answers are made up: three GPUs, of which the last cannot compute."""
    monkeypatch.setattr(devices, "_accelerator", lambda: "cuda")
    monkeypatch.setattr(devices, "_fault", lambda device: "too old" if device.index == 2 else None)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    chosen = [str(choose_device(None, slot)) for slot in range(5)]
    assert chosen == ["cuda:0", "cuda:1", "cpu", "cuda:0", "cuda:1"]
    assert str(choose_device("cuda", 4)) == str(choose_device("cuda:1", 0)) == "cuda:1"


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_site_chooses_the_gpu_and_gives_its_memory_back():
    used = []
    with Federation([site("a", PARTS[0])]) as federation:
        run = federation.train(
            network().cuda(),
            rounds=20,
            on_round=lambda _: used.append(torch.cuda.memory_allocated()),
        )
    assert run.history[0]["sites"][0]["device"].startswith("cuda")
    assert all(tensor.is_cpu for tensor in run.model.state_dict().values())
    assert max(used[2:]) <= used[1]
