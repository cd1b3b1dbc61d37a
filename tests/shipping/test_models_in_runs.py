"""Every kind of state dict, through a whole run and back from its folder."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from orchestrator import Federation, FedspanError, Run, Training
from orchestrator.algorithms import FedAdam
from tests.helpers import site
from tests.shipping.cases import assert_weights, plain_fedavg, points

pytestmark = pytest.mark.thorough

WHOLE = Training(lr=0.1, batch_size=1000)
PARTS = [points(30, seed=1), points(10, seed=2)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def train(model, parts=PARTS, rounds=2, training=WHOLE, **options):
    with Federation(
        [site(f"s{i}", part, device="cpu") for i, part in enumerate(parts)]
    ) as federation:
        return federation.train(model, rounds=rounds, training=training, **options)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 3, 2, bias=False), nn.BatchNorm2d(3)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, inputs):
        features = self.norm(self.conv(inputs.view(-1, 1, 2, 2))).flatten(1)
        return features * self.mask * self.temperature


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, 4), nn.Linear(4, 3)
        self.head.weight = self.embedding.weight

    def forward(self, inputs):
        return self.head(self.embedding(inputs[:, :3].argmax(1)) + inputs)


class Named(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.submodule, self.module = wrap(nn.Linear(4, 5)), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.module(self.submodule(inputs).tanh())


class Unusual(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("phase", torch.tensor([1 + 2j, 3j], dtype=torch.complex128))
        self.register_buffer("tiny", torch.tensor([0.5, 3]).to(torch.float8_e4m3fn))
        self.register_buffer("big", torch.tensor([2**62 + 1, -(2**62) - 1]))
        self.register_buffer("wide", torch.tensor([65535], dtype=torch.uint16))
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("graph", torch.eye(4).to_sparse())
        self.register_buffer("scratch", torch.full((3,), 2.0), persistent=False)
        self.frozen = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))

    def forward(self, inputs):
        return super().forward(self.frozen((self.graph @ inputs.T).T)) * self.scratch

    def get_extra_state(self):
        return {"version": 3}

    def set_extra_state(self, state):
        assert state == {"version": 3}


def normalised():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    return nn.Sequential(first, nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)))


@pytest.mark.parametrize("build", [Mixed, Tied, Named, normalised])
def test_a_run_equals_plain_pytorch_and_reloads(build, tmp_path):
    model = build()
    before = copy.deepcopy(model.state_dict())
    run = train(model, out=tmp_path / "run")
    expected = plain_fedavg(model, PARTS, rounds=2, lr=0.1)
    assert_weights(run.model, expected)
    assert_weights(Run.load(tmp_path / "run", model=build()).model, expected)
    assert_weights(model, before, tolerance=0)


def test_tied_weights_stay_tied_and_take_one_server_step_a_round(tmp_path):
    class Once(Tied):
        def __init__(self):
            super().__init__()
            del self.head.weight

        def forward(self, inputs):
            features = self.embedding(inputs[:, :3].argmax(1)) + inputs
            return F.linear(features, self.embedding.weight, self.head.bias)

    tied, once = Tied(), Once()
    once.load_state_dict(tied.state_dict(), strict=False)
    train(tied, algorithm=FedAdam(0.1), rounds=1, out=tmp_path / "run")
    run = train(tied, algorithm=FedAdam(0.1), out=tmp_path / "run", resume=True)
    expected = train(once, algorithm=FedAdam(0.1)).model.embedding.weight
    for model in (run.model, Run.load(tmp_path / "run", model=Tied()).model):
        assert model.head.weight is model.embedding.weight
        torch.testing.assert_close(model.head.weight, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_rare_dtypes_and_sparse_quantized_and_extra_state_survive_a_run(tmp_path):
    model = Unusual()
    run = train(model, parts=PARTS[:1], rounds=1, out=tmp_path / "run")
    inputs, labels = PARTS[0].tensors
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), labels), model.weight)
    torch.testing.assert_close(run.model.weight, model.weight - 0.1 * gradient)

    run = train(model, out=tmp_path / "two")
    loaded = Run.load(tmp_path / "two", model=model).model
    for name in ("phase", "tiny", "big", "wide", "empty", "graph"):
        for result in (run.model, loaded):
            torch.testing.assert_close(getattr(result, name), getattr(model, name), atol=0, rtol=0)
    assert torch.equal(loaded(inputs), run.model(inputs))


@pytest.mark.filterwarnings("ignore")
def test_a_pruned_model_with_the_old_weight_norm_trains():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 3))
        prune.l1_unstructured(model[1], "weight", amount=0.5)
        return model

    expected, (inputs, labels) = build(), PARTS[0].tensors
    F.cross_entropy(expected(inputs), labels).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    run = train(build(), PARTS[:1], rounds=1)
    torch.testing.assert_close(run.model(inputs), expected(inputs))


class Projected(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("projection", torch.randn(4, 4), persistent=False)

    def forward(self, inputs):
        return super().forward(inputs @ self.projection)


def test_what_is_random_and_outside_the_state_dict_is_as_it_was_in_training():
    run = train(Projected, [(PARTS[0], PARTS[1])], seed=7)
    loss = F.cross_entropy(run.model(PARTS[1].tensors[0]), PARTS[1].tensors[1])
    assert run.history[-1]["test_loss"] == pytest.approx(loss.item(), abs=1e-6)


def test_a_trainable_sparse_parameter_is_refused():
    model = nn.Linear(4, 3)
    model.graph = nn.Parameter(torch.eye(3).to_sparse())
    with pytest.raises(FedspanError, match="graph is a sparse parameter"):
        train(model)


def test_statistics_are_averaged_by_samples():
    parts = [
        TensorDataset(torch.full((count, 3), mean), torch.arange(count) % 3)
        for count, mean in ((30, 0.0), (10, 4.0))
    ]
    run = train(nn.BatchNorm1d(3, momentum=1.0), parts, rounds=1)
    assert run.model.running_mean.tolist() == [1.0] * 3
    assert run.model.num_batches_tracked.item() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_from_large_sites_average_to_themselves(dtype):
    model = nn.Linear(4, 3).to(dtype)
    model.bias.data.fill_(300)
    inputs, labels = points(100_000).tensors
    parts = [TensorDataset(inputs.to(dtype), labels)] * 3
    run = train(model, parts, rounds=1, training=Training(lr=0, steps=1))
    assert run.history[0]["samples"] == 300_000
    assert_weights(run.model, model.state_dict(), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_of_any_precision_learns_from_ordinary_data(dtype):
    with Federation([site("a", "digits")]) as federation:
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).to(dtype)
        run = federation.train(model, rounds=2, training=Training(lr=0.1))
    assert run.history[-1]["test_accuracy"] > 0.8
    assert run.model[1].weight.dtype == dtype


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, compiled, lambda module: compiled(nn.DataParallel(module))]
)
@pytest.mark.parametrize("given_as", ["module", "function"])
def test_wrapped_models_train_and_export_as_the_plain_class(wrap, given_as, tmp_path):
    def build():
        torch.manual_seed(0)
        return wrap(Named(wrap))

    expected = plain_fedavg(Named(), PARTS, rounds=2, lr=0.1)
    run = train(build() if given_as == "module" else build, out=tmp_path / "run")
    assert_weights(run.model, expected)
    assert_weights(Run.load(tmp_path / "run", model=Named()).model, expected)


def test_a_lazy_module_gets_its_shape_from_the_sites_data(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.LazyLinear(10))
    with Federation([site("a", "digits")]) as federation:
        run = federation.train(model, rounds=2, training=Training(lr=0.1), out=tmp_path / "run")
    assert run.history[-1]["test_accuracy"] > 0.8
    assert model[1].has_uninitialized_params()
    assert_weights(Run.load(tmp_path / "run", model=model).model, run.model.state_dict())


def test_a_lazy_module_whose_input_is_unknown_is_refused_with_the_fix():
    tokens = TensorDataset(torch.arange(6), torch.arange(6) % 3)
    with pytest.raises(FedspanError, match=r"(?i)lazy.*batch"):
        train(nn.Sequential(nn.Embedding(6, 2), nn.LazyLinear(3)), [tokens])


def test_a_last_batch_of_one_sample_does_not_stop_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    data = points(33)
    run = train(model, [(data, data)], rounds=1, training=Training(batch_size=32))
    with torch.no_grad():
        loss = F.cross_entropy(run.model.eval()(data.tensors[0]), data.tensors[1])
    assert run.history[0]["samples"] == 33
    assert run.history[0]["test_loss"] == pytest.approx(loss.item(), abs=1e-6)


LOAD_ELSEWHERE = """
import sys, torch
from safetensors.torch import load_file
sys.modules["orchestrator"] = sys.modules["endpoint_functions"] = None
model = torch.nn.Sequential(
    torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
)
model.load_state_dict(load_file("run/model.safetensors"), strict=True)
inputs, labels = torch.load("test.pt")
print((model.eval()(inputs).argmax(1) == labels).double().mean().item())
"""


@pytest.mark.slow
def test_the_export_loads_strictly_with_only_torch_and_scores_as_reported(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    test = points(500, seed=9)
    torch.save(test.tensors, tmp_path / "test.pt")
    run = train(nn.DataParallel(model), rounds=5, test=test, out=tmp_path / "run")
    printed = subprocess.check_output([sys.executable, "-c", LOAD_ELSEWHERE], cwd=tmp_path)
    assert float(printed) == pytest.approx(run.history[-1]["test_accuracy"])
