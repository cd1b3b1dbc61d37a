"""Private runs through the public interface, against steps that are worked out here."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector as flat
from torch.utils.data import TensorDataset

from orchestrator import Data, Federation, FedspanError, Privacy, Run, Training
from orchestrator import algorithms as a
from orchestrator.schedules import Buffered, Sync
from tests.cli.commands import write
from tests.helpers import blobs, site, small_net, train

pytestmark = pytest.mark.slow  # importing Opacus alone takes seconds

FAINT = 1e-7
"""A noise that leaves the clipping in plain sight."""
WHOLE = Training(lr=0.5, steps=1, batch_size=1000)


def clipped(vector, clip):
    return vector * min(1, clip / vector.norm())


def gradient(model, inputs, labels):
    loss = functional.cross_entropy(model(inputs), labels)
    return flat(torch.autograd.grad(loss, list(model.parameters())))


def change(run, model):
    return (flat(run.model.parameters()) - flat(model.parameters())).detach()


def patients(path="visits.csv", people=40):
    generator = torch.Generator().manual_seed(0)
    lines = ["family,x,y,ill"]
    for person in range(people):
        for x, y in torch.randn(1 + person % 3, 2, generator=generator).tolist():
            lines.append(f"p{person},{x:.3f},{y + 50:.3f},{int(x > 0)}")
    write(path, "\n".join(lines))
    return [line.split(",") for line in lines[1:]]


def test_each_sample_is_clipped_also_where_clients_would_step_together():
    model, clients = small_net(), [blobs(12, seed) for seed in range(6)]
    run = train([site("a", clients)], model, training=WHOLE, privacy=Privacy(noise=FAINT, clip=0.3))
    each = [gradient(model, x[None], y[None]) for client in clients for x, y in client]
    expected = -0.5 * sum(clipped(own, 0.3) for own in each) / len(each)
    torch.testing.assert_close(change(run, model), expected, rtol=1e-3, atol=1e-6)


def test_a_patients_rows_are_clipped_together():
    rows, model = patients(), nn.Linear(2, 2)
    data = Data("visits.csv", label="ill", group="family", holdout=0, normalize=False)
    privacy = Privacy(noise=FAINT, clip=0.3, unit="group")
    run = train([site("a", data)], model, training=WHOLE, privacy=privacy)
    total = 0
    for person in {row[0] for row in rows}:
        own = torch.tensor([list(map(float, row[1:])) for row in rows if row[0] == person])
        total += clipped(gradient(model, own[:, :2], own[:, 2].long()), 0.3)
    torch.testing.assert_close(change(run, model), -0.5 * total / 40, rtol=1e-3, atol=1e-6)
    assert run.privacy[0]["unit"] == "group"


@pytest.mark.parametrize("workers", [1, 2])
def test_each_clients_change_is_clipped_and_counts_once(workers):
    model, clients = small_net(), [blobs(size, size) for size in (5, 9, 9, 9, 9, 60)]
    changes = [-0.5 * gradient(model, *client.tensors) for client in clients]
    clip = float(torch.stack(changes).norm(dim=1).median())
    diverging = TensorDataset(torch.full((4, 4), torch.nan), torch.zeros(4).long())
    sites = [site("a", [*clients, diverging], workers=workers)]
    run = train(
        sites, model, training=WHOLE, privacy=Privacy(noise=FAINT, clip=clip, unit="client")
    )
    expected = sum(clipped(own, clip) for own in changes) / 7
    torch.testing.assert_close(change(run, model), expected, rtol=1e-3, atol=1e-6)
    assert run.history[0]["samples"] == 105 and not run.events


class Idle(nn.Linear):
    """Its `spare` gets no gradient, so that whatever moves it is noise."""

    def __init__(self):
        super().__init__(4, 3)
        self.spare = nn.Parameter(torch.zeros(100_000))


@pytest.mark.parametrize(
    ("unit", "clients", "training", "deviation"),
    [
        # lr * noise * clip / batch, over 9 steps of which a third draw no sample
        ("sample", 1, Training(lr=0.1, steps=9, batch_size=1), 0.1 * 2 * 0.5 * 3),
        ("sample", 1, Training(lr=0.1, steps=1, batch_size=5, accumulate=2), 0.1 * 2 * 0.5 / 10),
        ("sample", 1, Training(lr=0.1, steps=1, batch_size=99), 0.1 * 2 * 0.5 / 30),
        ("client", 5, Training(lr=0.1), 2 * 0.5 / 5),
    ],
)
def test_the_noise_has_the_stated_deviation(unit, clients, training, deviation):
    sites = [site("a", [blobs(30, seed) for seed in range(clients)], workers=2)]
    run = train(sites, Idle(), training=training, privacy=Privacy(noise=2, clip=0.5, unit=unit))
    assert float(run.model.spare.detach().std()) == pytest.approx(deviation, rel=0.015)


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_two_runs_with_one_seed_differ(unit):
    privacy = Privacy(epsilon=3, unit=unit)
    one, other = (train([site("a", blobs(30))], Idle(), privacy=privacy) for _ in range(2))
    assert abs(torch.stack([one.model.spare, other.model.spare]).corrcoef()[0, 1]) < 0.02


def test_a_run_learns_spends_its_budget_and_says_so():
    sites = [site("a", (blobs(600), blobs(200, 1))), site("b", [blobs(300, 2), blobs(150, 3)])]
    sites.append(site("c", blobs(40, 4), role="test"))
    training = Training(lr=0.3, batch_size=64)
    run = train(sites, small_net(), rounds=5, training=training, privacy=Privacy(epsilon=8))
    assert run.status == "finished" and run.history[-1]["test_accuracy"] > 0.7
    assert [row["client"] for row in run.privacy] == ["a", "b/0", "b/1"]
    for row in run.privacy:
        assert list(row) == ["site", "client", "unit", "epsilon", "delta", "not_covered"]
        assert 7.95 < row["epsilon"] <= 8 and (row["unit"], row["delta"]) == ("sample", 1e-5)
        assert any("held-out" in item for item in row["not_covered"])
    spent = [record["epsilon"] for record in run.history]
    assert spent == sorted(set(spent)) and spent[-1] == max(r["epsilon"] for r in run.privacy)
    assert {record["train_loss"] for record in run.history} == {None}
    assert Run.load(run.folder).privacy == run.privacy
    assert train(sites[:1], small_net()).privacy == []


@pytest.mark.parametrize(
    ("unit", "options"),
    [
        *(
            ("sample", {"algorithm": algorithm})
            for algorithm in (a.FedProx(), a.Scaffold(), a.FedNova(), a.FedSGD(), a.Ditto())
        ),
        ("sample", {"algorithm": a.LOSP()}),
        ("sample", {"algorithm": a.KeepLocal(), "compression": "int8"}),
        ("sample", {"training": Training(optimizer="adam", keep_optimizer=True)}),
        ("sample", {"training": Training(precision="bf16", evaluate_local=True)}),
        ("sample", {"objective": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction="sum")}),
        ("sample", {"secure_sum": True, "algorithm": a.Scaffold()}),
        ("client", {"secure_sum": True}),
        ("client", {"algorithm": a.FedAdam(), "compression": "int8"}),
        ("client", {"algorithm": a.Median()}),
        ("client", {"training": Training(loop=lambda model, batches, optimizer: 0.25)}),
    ],
)
def test_what_works_with_it_spends_just_its_budget(unit, options):
    sites = [site(f"s{n}", (blobs(40 + n, n), blobs(9))) for n in range(3)]
    run = train(sites, small_net(), rounds=2, privacy=Privacy(epsilon=2, unit=unit), **options)
    assert run.status == "finished" and run.history[-1]["train_loss"] is None
    assert all(1.98 < row["epsilon"] <= 2 for row in run.privacy) and len(run.privacy) == 3


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_a_secure_sum_gives_the_same_mean(unit):
    def trained(secure_sum):
        sites = [site(f"s{n}", [blobs(10 + n, n), blobs(20, 9 + n)]) for n in range(3)]
        privacy = Privacy(noise=FAINT, clip=0.1, unit=unit)
        return train(sites, small_net(), training=WHOLE, privacy=privacy, secure_sum=secure_sum)

    plain, summed = (flat(trained(secure_sum).model.parameters()) for secure_sum in (False, True))
    torch.testing.assert_close(summed, plain, rtol=0, atol=1e-6)


def test_clients_that_are_seldom_drawn_plan_for_fewer_rounds(tmp_path):
    sites = [site("a", [blobs(8, n) for n in range(20)], workspace=tmp_path / "w")]
    privacy = Privacy(epsilon=3, unit="client")
    run = train(sites, small_net(), rounds=40, schedule=Sync(0.1), privacy=privacy)
    assert run.status == "finished" and max(row["epsilon"] for row in run.privacy) <= 3
    [ledger] = tmp_path.glob("w/ledgers/*.jsonl")
    noise = json.loads(ledger.read_text().splitlines()[-1])["noise"]
    assert 1.49 * 4**0.5 < noise < 1.49 * 15**0.5  # one release needs 1.49, and 4 are expected


def test_an_asynchronous_run_stays_within_its_budget():
    sites = [site(f"s{n}", blobs(20, n)) for n in range(3)]
    run = train(sites, small_net(), rounds=4, schedule=Buffered(size=2), privacy=Privacy(epsilon=3))
    assert run.history and all(row["epsilon"] <= 3 for row in run.privacy)


@pytest.mark.parametrize("secure_sum", [False, True])
@pytest.mark.parametrize(("unit", "noise"), [("sample", 2.0), ("client", 2.8)])
def test_a_spent_budget_ends_the_run_with_its_model(unit, noise, secure_sum, caplog):
    sites = [site(f"s{n}", blobs(64 * n, n)) for n in (1, 2, 3)]
    options = {"rounds": 50, "out": "run", "resume": True, "secure_sum": secure_sum}
    models = []

    def keep(record):
        models.append(copy.deepcopy(Run.load("run", small_net()).model))

    privacy = Privacy(epsilon=3, noise=noise, unit=unit)
    run = train(sites, small_net(), privacy=privacy, on_round=keep, **options)
    assert run.status == "stopped" and 1 < len(run.history) < 10
    assert "goes on without" not in caplog.text and "may have spent more" not in caplog.text
    spent = "site 's1'; site 's2'; site 's3'" if unit == "client" else "site 's1'"
    assert f"the privacy budget of {spent} is spent" in Path("run/run.json").read_text()
    assert torch.equal(flat(run.model.parameters()), flat(models[-1].parameters()))
    assert 2.5 < max(row["epsilon"] for row in run.privacy) <= 3
    again = train(sites, small_net(), privacy=privacy, **options)
    assert again.status == "stopped" and len(again.history) == len(run.history)
    more = Privacy(epsilon=4, noise=noise, unit=unit)
    with pytest.raises(FedspanError, match=r"privacy\.epsilon was 3\.0 and is now 4\.0"):
        train(sites, small_net(), privacy=more, **options)
    longer = train(sites, small_net(), privacy=more, accept_changes=True, **options)
    assert len(longer.history) > len(run.history) and 3 < longer.privacy[0]["epsilon"] <= 4


def test_a_budget_too_small_for_one_round_is_an_error():
    with pytest.raises(FedspanError, match=r"too small for one round\. Raise epsilon"):
        train([site("a", blobs(20))], small_net(), privacy=Privacy(epsilon=1, noise=0.5))


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, Privacy(3)), (Privacy(3), None), (Privacy(3), Privacy(3, unit="client"))],
)
def test_a_run_cannot_gain_lose_or_change_its_kind_of_privacy(before, after):
    sites, options = [site("a", blobs(20))], {"out": "run", "resume": True}
    train(sites, small_net(), privacy=before, **options)
    with pytest.raises(FedspanError, match=r"privacy was .* start a new run"):
        train(sites, small_net(), rounds=2, privacy=after, accept_changes=True, **options)


def test_scaling_comes_from_held_out_rows_and_no_class_is_counted(caplog):
    patients()
    write("test.csv", "family,x,y,ill\n" + "".join(f"q,{n},7,{n % 2}\n" for n in range(1, 10)))
    options = {"label": "ill", "ignore": ["family"]}
    data = Data("visits.csv", test="test.csv", **options)
    run = train([site("a", data)], "logistic", privacy=Privacy(3))
    assert run.schema["mean"] == [5, 7] and run.clients[0]["labels"] == {}
    unscaled = train(
        [site("a", Data("visits.csv", holdout=0, **options))], "mlp", privacy=Privacy(3)
    )
    assert unscaled.schema["mean"] == [0, 0] and "say normalize=False" in caplog.text
    plain = train([site("a", data)], "logistic")
    hashes = [json.loads((r.folder / "run.json").read_text())["fingerprints"] for r in (run, plain)]
    assert hashes[0] != hashes[1]


def test_a_declared_scale_is_used_and_nothing_is_measured_for_it(caplog):
    patients()

    def federation(scale):
        data = Data("visits.csv", label="ill", ignore=["family"], holdout=0, scale=scale)
        return Federation([site("a", data), site("b", data)])

    known = federation({"X": [0, 1], "y": (50, 2)})
    for options in ({"privacy": Privacy(3)}, {"secure_sum": True}):
        run = known.train("logistic", rounds=1, **options)
        assert (run.schema["mean"], run.schema["std"]) == ([0, 50], [1, 2])
    assert "normalize=False" not in caplog.text and len(run.predict("visits.csv")) == 79
    assert "variance" not in " ".join(known.check("logistic").rows[0]["leaves"])
    partly = federation({"x": [3, 4]}).train("logistic", rounds=1)
    assert partly.schema["mean"] == pytest.approx([3, 50], abs=0.5)
    for scale, message in [
        ({"z": [0, 1]}, "no input column of numbers"),
        ({"x": [0, 0]}, "deviation above 0"),
        ({"x": 5}, "mean and deviation"),
        ([0, 1], "mean and deviation"),
    ]:
        with pytest.raises(FedspanError, match=message):
            federation(scale).train("logistic", rounds=1)


def test_changed_data_is_still_noticed_on_resume():
    options = {"privacy": Privacy(noise=1), "out": "run", "resume": True}
    train([site("a", blobs(20))], small_net(), **options)
    assert len(train([site("a", blobs(20))], small_net(), rounds=2, **options).history) == 2
    with pytest.raises(FedspanError, match="has other samples"):
        train([site("a", blobs(20, seed=1))], small_net(), rounds=3, **options)


def test_check_foretells_the_noise_and_spends_nothing(tmp_path):
    sites = [site("a", [(blobs(n), blobs(9)) for n in (200, 50)], workspace=tmp_path / "w")]
    with Federation(sites) as federation:
        found = federation.check(small_net(), privacy=Privacy(epsilon=3), rounds=4)
        assert found.ok and not list(tmp_path.glob("w/**/*.jsonl"))
        short = federation.check(small_net(), privacy=Privacy(3, noise=2.0), rounds=50)
        none = federation.check(small_net(), privacy=Privacy(1, noise=0.5))
        run = federation.train(small_net(), rounds=4, privacy=Privacy(epsilon=3))
    [row], [ledger] = found.rows, tmp_path.glob("w/ledgers/*.jsonl")
    charges = list(map(json.loads, ledger.read_text().splitlines()[1:]))
    assert row["noise"] == max(charge["noise"] for charge in charges)
    assert row["epsilon"] == run.privacy[1]["epsilon"]
    assert f"noise of {row['noise']:.3g} times the clip" in " ".join(repr(found).split())
    assert short.ok and "ends the run after 1 of 50 rounds" in " ".join(short.warnings)
    assert "does not pay for one round" in none.problems[0]


def test_the_exported_card_states_the_guarantee():
    run = train([site("a", blobs(20))], "logistic", privacy=Privacy(epsilon=3))
    card = (run.export("exported") / "README.md").read_text()
    assert "epsilon 3.00 of 3 for each sample, at delta 1e-05" in card
    assert all(f"- {item}" in card for item in run.privacy[0]["not_covered"])


def test_no_token_of_a_file_is_in_two_samples():
    """Shifted windows would overlap, and one window could move the sum by twice the clip."""

    class Bigram(nn.Embedding):
        def forward(self, input_ids, **_):
            return super().forward(input_ids)

    np.save("tokens.npy", np.arange(64))
    model, data = Bigram(64, 64), Data("tokens.npy", window=8, holdout=0)
    options = {"objective": "causal_lm", "privacy": Privacy(noise=FAINT), "training": WHOLE}
    run = train([site("a", data)], model, **options)
    moved = change(run, model).view(64, 64).norm(dim=1) > 1e-5
    assert moved.tolist() == [token % 8 < 7 for token in range(64)]  # a window's last predicts none
