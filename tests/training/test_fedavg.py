"""FedAvg and a client's settings, against plain PyTorch and hand calculations."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Federation, FedspanError, Objective, Run, Site, Training
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.training.toys import Scalar, constant, half_square


def plain_fedavg(model, datasets, rounds, make_optimizer, batch_size, epochs=1):
    model = copy.deepcopy(model)
    for _ in range(rounds):
        states = []
        for dataset in datasets:
            local = copy.deepcopy(model).train()
            optimizer = make_optimizer(local.parameters())
            for _ in range(epochs):
                for x, y in zip(*(t.split(batch_size) for t in dataset.tensors), strict=True):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(local(x), y).backward()
                    optimizer.step()
            states.append(local.state_dict())
        shares = torch.tensor([len(each) for each in datasets]).double()
        shares /= shares.sum()
        mean = {
            k: sum(s[k].double() * p for s, p in zip(states, shares, strict=True))
            for k in states[0]
        }
        model.load_state_dict(
            {k: v if states[0][k].is_floating_point() else v.round() for k, v in mean.items()}
        )
    return model


def pictures(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randn(count, 2, 8, 8, generator=generator),
        torch.randint(3, (count,), generator=generator),
    )


def conv_net():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(36, 3))


@pytest.mark.slow
@pytest.mark.parametrize("make_site", [site, pytest.param(Site, marks=pytest.mark.slow)])
def test_equals_a_plain_loop_on_unequal_sites_with_batch_norm(make_site):
    datasets = [pictures(20, 1), pictures(75, 2), pictures(46, 3)]
    model = conv_net()
    before = copy.deepcopy(model)
    training = Training(
        lr=0.05, momentum=0.9, weight_decay=1e-3, batch_size=16, epochs=2, shuffle=False
    )
    sites = [make_site(name, data) for name, data in zip("abc", datasets, strict=True)]
    run = train(sites, model, rounds=3, training=training)

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=1e-3)

    expected = plain_fedavg(model, datasets, 3, sgd, 16, epochs=2)
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert_same_bits(model, before)
    # Folding at a site and over its workers gives the same mean. A counter is rounded at each fold.
    sites = [site("a", datasets[0]), site("b", datasets[1:], workers=2)]
    folded, whole = train(sites, model, rounds=3, training=training).model, expected
    assert abs(folded[1].num_batches_tracked - whole[1].num_batches_tracked) <= 3
    folded[1].num_batches_tracked = whole[1].num_batches_tracked
    torch.testing.assert_close(folded.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adam", {}),
        ("AdamW", {"betas": (0.8, 0.9)}),
        (torch.optim.RMSprop, {}),
        ("sgd", {"dampening": 0.1}),
    ],
)
def test_any_torch_optimizer(optimizer, options):
    datasets = [blobs(40, 1), blobs(24, 2)]
    training = Training(optimizer=optimizer, optimizer_options=options, shuffle=False, batch_size=8)
    run = train([site("a", datasets)], small_net(), rounds=2, training=training)
    classes = {"adam": torch.optim.Adam, "AdamW": torch.optim.AdamW, "sgd": torch.optim.SGD}
    factory = classes.get(optimizer, optimizer)
    expected = plain_fedavg(small_net(), datasets, 2, lambda p: factory(p, lr=0.01, **options), 8)
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


def scalar_run(sites, rounds=1, **training):
    return train(
        sites, Scalar(), rounds=rounds, objective=half_square, training=Training(**training)
    )


def test_an_optimizer_that_needs_a_closure():
    run = scalar_run([site("a", constant(3, 4))], optimizer="lbfgs", lr=1)
    assert run.model.w.item() == pytest.approx(3)


def test_sites_are_weighted_by_samples_not_batches():
    run = scalar_run([site("a", constant(0, 10)), site("b", constant(1, 90))], lr=1, batch_size=100)
    assert run.model.w.item() == pytest.approx(0.9)
    assert run.history[0]["train_loss"] == pytest.approx(0.45)


def test_a_site_without_samples_has_no_weight():
    run = scalar_run([site("a", constant(5, 0)), site("b", constant(1, 8))], lr=1)
    assert run.model.w.item() == 1
    with pytest.raises(FedspanError, match="no site has a training sample"):
        scalar_run([site("a", constant(5, 0)), site("b", constant(1, 0))])


def test_running_statistics_are_averaged():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))
    sites = [
        site(name, TensorDataset(torch.full((count, 1), mean), torch.zeros(count).long()))
        for name, mean, count in [("a", 0.0, 30), ("b", 4.0, 10)]
    ]
    assert train(sites, model).model[0].running_mean.item() == pytest.approx(1)


def test_settings_for_each_site():
    overrides = [{}, {"epochs": 3}, {"steps": 7}, {"batch_size": 5}, {"max_samples": 10}, {"lr": 0}]
    sites = [site(f"s{i}", constant(1, 20), training=each) for i, each in enumerate(overrides)]
    run = scalar_run(sites, lr=0.5, batch_size=10)
    steps, samples = [2, 6, 7, 4, 1, 2], [20, 20, 20, 20, 10, 20]
    assert [(row["steps"], row["samples"]) for row in run.site_history] == list(
        zip(steps, samples, strict=True)
    )
    reached = [1 - 0.5**count for count in steps[:5]] + [0]
    mean = sum(w * n for w, n in zip(reached, samples, strict=True)) / sum(samples)
    assert run.model.w.item() == pytest.approx(mean)


@pytest.mark.parametrize("rates", [{"lr": lambda round: 0.5**round}, {"lr": 0.5, "lr_decay": 0.5}])
def test_learning_rate_schedules(rates):
    run = scalar_run([site("a", constant(1, 4))], rounds=3, **rates)
    assert run.model.w.item() == pytest.approx(1 - 0.5 * 0.75 * 0.875)


def test_gradient_clipping():
    run = scalar_run([site("a", constant(100, 4))], lr=0.5, max_grad_norm=2)
    assert run.model.w.item() == pytest.approx(1, abs=1e-4)


def test_own_loop_gets_the_rounds_batches_and_reports_its_loss():
    def loop(model, batches, optimizer):
        assert len(batches) == 4
        for inputs, targets in batches:
            optimizer.zero_grad()
            half_square(model(inputs), targets).backward()
            optimizer.step()
        return torch.tensor(7.0)

    run = scalar_run([site("a", constant(1, 8))], lr=0.5, batch_size=4, epochs=2, loop=loop)
    assert run.model.w.item() == 1 - 0.5**4
    assert (run.history[0]["train_loss"], run.history[0]["steps"]) == (7, 4)


def test_a_model_that_calls_view_trains_like_one_that_does_not():
    class Viewing(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x.view(len(x), -1) if isinstance(layer, nn.Flatten) else layer(x)
            return x

    runs = [
        train([site("a", pictures(40, 1))], m, rounds=2) for m in (conv_net(), Viewing(*conv_net()))
    ]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_shuffles_differ_by_seed_client_and_round(tmp_path):
    def loop(model, batches, optimizer):
        with (tmp_path / "orders").open("a") as file:
            print(next(iter(batches))[1].tolist(), file=file)

    data = TensorDataset(torch.zeros(30, 1), torch.arange(30.0))
    for seed in (0, 1, 0):
        train(
            [site("a", [data, data])],
            Scalar(),
            rounds=2,
            training=Training(loop=loop),
            seed=seed,
            objective=half_square,
        )
    orders = (tmp_path / "orders").read_text().splitlines()
    assert len(set(orders[:8])) == 8
    assert orders[8:] == orders[:4]


def plain_metrics(model, *datasets):
    x, y = (torch.cat(side) for side in zip(*(each.tensors for each in datasets), strict=True))
    with torch.no_grad():
        output = model.eval()(x)
    return {
        "test_loss": pytest.approx(nn.functional.cross_entropy(output, y).item()),
        "test_accuracy": pytest.approx((output.argmax(1) == y).float().mean().item()),
    }


def reported(record):
    return {key: record[key] for key in ("test_loss", "test_accuracy")}


def test_evaluation_at_the_sites_equals_that_of_the_pooled_data():
    tests = [blobs(33, 3), blobs(7, 4)]
    sites = [site("a", (blobs(50, 1), tests[0])), site("b", (blobs(20, 2), tests[1]))]
    with Federation(sites) as federation:
        run = federation.train(small_net(batch_norm=True), rounds=3, evaluate_every=2)
        again = federation.evaluate(run.model)
    assert [record["test_loss"] is None for record in run.history] == [True, False, False]
    assert reported(run.history[-1]) == reported(again) == plain_metrics(run.model, *tests)
    assert (
        reported(again["sites"][1])
        == reported(run.clients[1])
        == plain_metrics(run.model, tests[1])
    )


def test_evaluation_on_the_orchestrators_own_data():
    run = train([site("a", blobs(50, 1))], small_net(), rounds=2, test=blobs(40, 9))
    assert reported(run.history[-1]) == plain_metrics(run.model, blobs(40, 9))


def test_the_run_folder_opens_again(tmp_path):
    run = train([site("a", (blobs(50), blobs(9, 1)), device="cpu")], small_net, rounds=2, out="out")
    assert json.loads((tmp_path / "out/run.json").read_text())["format"] == 3
    lines = (tmp_path / "out/history.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == run.history
    row = run.site_history[1]
    assert (row["round"], row["site"], row["samples"], row["device"]) == (2, "a", 50, "cpu")
    spent = ("bytes_down", "bytes_up", "seconds_waiting", "seconds_loading", "seconds_training")
    assert all(row[key] > 0 for key in spent)
    assert_same_bits(Run.load("out", model=small_net(seed=5)).model, run.model)
    with pytest.raises(FedspanError, match="holds no code"):
        _ = Run.load("out").model
    with pytest.raises(FedspanError, match="differs from the run's"):
        Run.load("out", model=small_net(batch_norm=True))


def test_a_named_model_is_rebuilt_from_the_folder_alone():
    run = train([site("a", "digits")], "logistic")
    assert_same_bits(Run.load(run.folder).model, run.model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Training(epochs=0), "epochs must be a whole number"),
        (lambda: Training(lr=float("nan")), "lr must be a finite number"),
        (lambda: Training(lr_decay=None), "lr_decay must be a finite number"),
        (lambda: Training(optimizer="adamm"), "Did you mean 'adam'"),
        (lambda: Training(optimizer="adam", momentum=0.9), "takes no momentum"),
        (lambda: Site("a", "digits", training={"epoch": 2}), "site 'a'.*Did you mean 'epochs'"),
        (lambda: Site("a", []), "site 'a'.*empty"),
        (lambda: Site("a", blobs(3), endpoint="0" * 32), "data never travels"),
        (lambda: Federation([Site("a", "digits")] * 2), "2 sites are named 'a'"),
        (lambda: Federation([]), "at least one"),
        (lambda: train([site("a", blobs(3))], 5), "model must be"),
        (lambda: train([site("a", blobs(3))], "mlp", rounds=0), "rounds must be"),
        (lambda: train([site("a", blobs(3))], "mlp", resume=True), "needs out="),
        (lambda: train([site("a", "/no/such/folder")], "mlp"), "site 'a'.*/no/such/folder"),
        (
            lambda: train([site("a", blobs(3))], small_net().requires_grad_(False)),
            "nothing to train",
        ),
        (lambda: Run.load("."), "not a run folder"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(FedspanError, match=message):
        make()


def test_numpy_numbers_serve_as_settings():
    def run_with(whole, fraction):
        training = Training(epochs=whole(2), lr=fraction(0.5))
        return train(
            [site("a", blobs(40))], small_net, rounds=whole(2), seed=whole(1), training=training
        )

    assert_same_bits(run_with(np.int64, np.float32).model, run_with(int, float).model)


def test_a_loop_that_freezes_weights_leaves_nothing_for_the_next_client():
    def loop(model, batches, optimizer, client):
        # Frozen in its own last turn, and never by the other client's.
        assert model.w.requires_grad == (client.round == 1)
        model.requires_grad_(True)
        for inputs, targets in batches:
            half_square(model(inputs), targets).backward()
            optimizer.step()
        model.requires_grad_(False)

    run = scalar_run([site("a", [constant(1, 4)] * 2)], rounds=3, lr=0.5, loop=loop)
    assert run.model.w.item() == 0.875


class Remembering(Scalar):
    def __init__(self, first, update):
        super().__init__()
        self.register_buffer("seen", torch.tensor(first))
        self.update = update

    def forward(self, inputs):
        self.seen = self.update(self.seen, inputs)
        return super().forward(inputs)


def test_evaluation_leaves_no_trace_in_a_buffer_that_forward_assigns():
    model = Remembering(0.0, lambda seen, inputs: seen + len(inputs))
    run = train(
        [site("a", (constant(1, 8), constant(1, 3)))], model, rounds=3, objective=half_square
    )
    assert run.model.seen.item() == 24


def test_an_infinite_buffer_may_be_a_mask_but_not_a_statistic():
    sites = [site("a", constant(1, 8))]
    mask = Remembering([0.0, -torch.inf], lambda seen, _: seen.clone())
    assert train(sites, mask, objective=half_square).model.seen.tolist() == [0, -torch.inf]
    lowest = Remembering(torch.inf, lambda seen, inputs: seen.minimum(inputs.min()))
    with pytest.raises(FedspanError, match=r"seen changed in training.*finite first value"):
        train(sites, lowest, objective=half_square)


def test_an_error_in_on_round_is_the_users_own():
    with pytest.raises(FileNotFoundError):
        train([site("a", blobs(4))], small_net(), on_round=lambda _: Path("no/such").read_text())


def test_an_objective_may_have_a_name_of_its_own():
    class Named(Objective):
        name = "focal"

        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])

    sites = [site("a", blobs(40))]
    own = train(sites, small_net(), objective=Named())
    assert_same_bits(Run.load(own.folder, small_net()).model, train(sites, small_net()).model)
