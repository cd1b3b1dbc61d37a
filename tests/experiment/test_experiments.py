"""Experiment files and flags give the same objects as the Python that they stand for."""

import inspect
import json
import re
import uuid
from pathlib import Path

import pytest
from safetensors.torch import load_file

from endpoint_functions.objectives import name_of
from orchestrator import Data, Federation, FedspanError, Model, Run, Site, Training, algorithms
from orchestrator.algorithms import FedAdam, FedProx
from orchestrator.cli.invocation import Invocation
from orchestrator.cli.options import Flags
from orchestrator.experiment.files import read_experiment
from orchestrator.experiment.schema import DataTable, Experiment, SiteTable
from orchestrator.schedules import Buffered, Sync
from orchestrator.shipping import fingerprint
from orchestrator.site import spec_of
from tests import helpers
from tests.cli.commands import experiment, write

A, B = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))


def plan(text=None, **flags):
    file = None if text is None else write("experiment.toml", text)
    with Invocation.of(Flags(file, **flags)).opened() as (_, built):
        return built


def test_every_argument_of_train_has_a_key():
    built = plan(f"""
        format = 1
        rounds = 7
        seed = 3
        patience = 2
        evaluate_every = 5
        compression = "int8"
        objective = "regression"
        test = {{ source = "held.csv", label = "y" }}
        model = {{ name = "resnet18", pretrained = true, zero_init_residual = true }}
        algorithm = {{ name = "fed-prox", mu = 0.5 }}
        schedule = {{ fraction = 0.5, deadline = 60 }}

        [training]
        lr = 0.3
        optimizer = "adam"
        optimizer_options = {{ betas = [0.8, 0.9] }}

        [[sites]]
        name = "a"
        endpoint = "{A}"
        data = {{ source = "/eagle/a.csv", label = "y", holdout = 0.2 }}
        training = {{ epochs = 2 }}
        endpoint_config = {{ account = "physics" }}

        [[sites]]
        name = "b"
        data = ["x.csv", "y.csv"]
        workers = 2
        device = "cpu"
    """)
    assert (built.rounds, built.seed, built.patience, built.evaluate_every) == (7, 3, 2, 5)
    assert (built.compression, name_of(built.objective)) == ("int8", "regression")
    assert built.test == Data("held.csv", label="y")
    assert built.model == Model("resnet18", True, zero_init_residual=True)
    assert type(built.algorithm) is FedProx and built.algorithm.mu == 0.5
    assert built.schedule == Sync(0.5) and built.schedule.deadline == 60
    options = {"betas": [0.8, 0.9]}
    assert built.training == Training(lr=0.3, optimizer="adam", optimizer_options=options)
    a, b = built.sites
    assert a.data == Data("/eagle/a.csv", label="y", holdout=0.2)
    assert (a.endpoint, a.training, a.endpoint_config) == (A, {"epochs": 2}, {"account": "physics"})
    assert (b.data, b.workers, b.device) == ([Data("x.csv"), Data("y.csv")], 2, "cpu")


def test_flags_override_the_file():
    text = """
        rounds = 7
        compression = "int8"
        data = { source = "MNIST", clients = 3, holdout = 0.3 }
        algorithm = { name = "FedProx", mu = 0.5 }
        training = { steps = 5, momentum = 0.9, lr = 1 }
    """
    built = plan(
        text, data=["digits"], clients=4, partition="shards:2", algorithm="fedadam", model="cnn",
        rounds=2, epochs=3, batch_size=8, lr=0.2, compression="none", seed=5,
        assignments=["algorithm.server_lr=0.7", "sites.local.workers=1", "schedule.quorum=2"],
    )  # fmt: skip
    assert built.sites[0].data == Data("digits", holdout=0.3).split(4, "shards:2", seed=5)
    assert built.training == Training(epochs=3, batch_size=8, lr=0.2, momentum=0.9)
    assert (built.rounds, built.compression, built.model) == (2, None, Model("cnn"))
    assert fingerprint(built.algorithm) == fingerprint(FedAdam(server_lr=0.7))
    assert (built.sites[0].workers, built.schedule.quorum) == (1, 2)
    assert plan(text, algorithm="fedprox").algorithm.mu == 0.5


def test_endpoints_share_the_clients():
    a, b = plan(data=["MNIST"], root=["~/at/site"], clients=5, endpoints=[A, B]).sites
    parts = Data("MNIST", root="~/at/site").split(5)
    assert (a.endpoint, a.data, b.endpoint, b.data) == (A, parts[:2], B, parts[2:])


def test_a_path_at_each_endpoint_is_used_whole():
    assert [s.data for s in plan(data=["/xrays"], endpoints=[A, B]).sites] == [Data("/xrays")] * 2


def test_an_endpoint_flag_picks_a_site_of_the_file():
    text = f"""
        sites = [
            {{ name = "a", endpoint = "{A}", data = "/a" }},
            {{ name = "b", endpoint = "{B}", data = "/b" }},
        ]
    """
    assert [(s.name, s.data) for s in plan(text, endpoints=["b"]).sites] == [("b", Data("/b"))]


def test_parts_give_groups_of_clients_their_own_options():
    built = plan("""
        schedule = { name = "buffered", size = 2 }
        data = [
            { source = "digits", clients = 4, parts = [0, 1] },
            { source = "digits", clients = 4, parts = [2, 3], relabel = 1 },
        ]
    """)
    shifted = Data("digits", relabel=1).split(4)
    assert built.sites[0].data == Data("digits").split(4)[:2] + shifted[2:]
    assert built.schedule == Buffered(2)


def test_the_lines_that_register_prints_work_as_pasted(fedspan, monkeypatch):
    monkeypatch.setenv("FEDSPAN_HOME", str(Path("home").absolute()))
    printed = fedspan("endpoint", "register", "polaris", "--id", A).out
    (site,) = plan(printed.partition("In an experiment file:")[2]).sites
    assert (site.name, site.endpoint, site.data) == ("polaris", A, Data("/path/at/this/site"))
    assert spec_of(plan(endpoints=["polaris"]).sites[0]).endpoint_id == A


NOT_ALGORITHMS = {"Algorithm", "Client", "Learner", "Round", "Setup", "Update"}


@pytest.mark.parametrize("name", sorted(set(algorithms.__all__) - NOT_ALGORITHMS))
def test_every_algorithm_is_built_by_name_with_its_defaults(name):
    kind = getattr(algorithms, name)
    built = plan(assignments=["training.keep_optimizer=true"], algorithm=name.lower()).algorithm
    assert type(built) is kind
    assert fingerprint(built) == fingerprint(kind())


MISTAKES = {
    "roundz = 3": "unknown key roundz. Did you mean 'rounds'?",
    'rounds = "3"': "rounds must be a whole number",
    "rounds = 0": "rounds must be greater than or equal to 1",
    "rounds = 2.5": "rounds must be a whole number",
    "format = 2": "Upgrade fedspan",
    "lr = 0.1": "It belongs under [training]",
    "[training]\nbatchsize = 8": "training.batchsize. Did you mean 'batch_size'?",
    "[training]\nrounds = 8": "Move rounds to the top",
    "[training]\nlr = -1": "training: lr must be",
    '[training]\nshuffle = "no"': "training.shuffle must be true or false",
    "[training]\nlr = 2024-01-01": "training.lr must be",
    '[training]\nloop = "gone.py:loop"': "gone.py, which does not exist",
    'model = "lenett"': "Did you mean 'lenet'?",
    "model = 3": "model must be a name in quotes or a table",
    "[model]\npretrained = true": "model.name is missing",
    '[model]\nname = "cnn"\npretraind = true': "model.pretraind. Did you mean 'pretrained'?",
    '[model]\nname = "cnn"\nseed = 1': "Move seed to the top",
    'algorithm = "FedProks"': "Did you mean 'FedProx'?",
    'algorithm = { name = "FedAdam", serverlr = 1 }': "Did you mean 'server_lr'?",
    'objective = "regresion"': "Did you mean 'regression'?",
    'schedule = "Buffered"': "needs schedule.size",
    'compression = "int9"': "Did you mean",
    '[sites]\nname = "a"': "Begin each site with [[sites]]",
    "sites = []": "[[sites]]",
    '[[sites]]\nnmae = "a"': "sites.0.nmae. Did you mean 'name'?",
    '[[sites]]\nname = "a"\ntraining = { epoch = 2 }': "sites.0.training.epoch. Did you mean",
    '[[sites]]\nname = "a"\n[[sites]]\nname = "a"': "2 sites are named 'a'",
    '[[sites]]\nname = "a"\ndata = "digits"': "[data] would not be used",
    '[[sites]]\nname = "a"\ndata = { source = "x", clients = "2" }': "sites.0.data.clients must",
    '[[sites]]\nname = "a"\ndata = { source = "x", cleints = 2 }': "Did you mean 'clients'?",
    '[[sites]]\nname = "a"\ndata = { source = "x", partition = "iid" }': "needs clients",
    '[[sites]]\nname = "a"\nstore = "s3://me:secret@bucket"': "has a password",
    '[[sites]]\nname = "a"\nmu = 0.1': "sites.0.mu. It belongs under [algorithm]",
    '[[sites]]\nname = "a"\nserver_lr = 1': "sites.0.server_lr. It belongs under [algorithm]",
    '[[sites]]\nname = "a"\nlr = 1': "the site's training, as in training = { lr = ... }",
    "model = lenet": "line 2",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_a_mistake_is_named_before_anything_is_made(fedspan, text, message):
    write("bad.toml", f'data = "digits"\n{text}')
    said = fedspan("run", "bad.toml", status=1).err
    assert said.startswith("fedspan: bad.toml") and message in said
    assert "Traceback" not in said and "secret" not in said
    assert not Path("runs").exists()


def test_a_run_folder_among_the_data_is_refused_before_anything_is_written(fedspan):
    write("tables/a.csv", "x,label\n1,0\n2,1\n")
    said = fedspan("run", "--data", "tables", "--out", "tables/run", status=1).err
    assert "lies in the data of site 'local'" in said
    assert not Path("tables/run").exists()


def test_files_that_are_not_experiments(fedspan):
    assert "cannot be read" in fedspan("run", "absent.toml", status=1).err
    Path("wide.toml").write_text("rounds = 1", "utf-16")
    assert "Save it as UTF-8" in fedspan("run", "wide.toml", status=1).err
    Path("huge.csv").write_bytes(b"1,2\n" * 2_000_000)
    assert "too large" in fedspan("run", "huge.csv", status=1).err
    assert "has no data" in fedspan("run", write("empty.toml", ""), status=1).err


def test_a_file_from_notepad():
    Path("notepad.toml").write_bytes('\ufeffrounds = 4\r\ndata = "digits"\r\n'.encode())
    assert Invocation.of(Flags(Path("notepad.toml"))).table["rounds"] == 4


OWN_CODE = """
    import torch
    from orchestrator.algorithms import FedAvg

    class Net(torch.nn.Linear):
        def __init__(self, width):
            super().__init__(width, 3)

    def points():
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(20, 4, generator=generator)
        return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))

    def loss(output, target, scale):
        return scale * torch.nn.functional.cross_entropy(output, target)

    def loop(model, batches, optimizer):
        with torch.no_grad():
            model.bias.fill_(6)

    class Scaled(FedAvg):
        def __init__(self, factor):
            self.factor = factor

        def step(self, round, update):
            return {name: each * self.factor for name, each in update.tensors["model"].items()}

    def stop(record):
        return True
"""


def test_code_and_paths_are_found_beside_the_file(fedspan):
    write("project/own_code.py", OWN_CODE)
    text = """
        out = "result"
        data = "own_code.py:points"
        on_round = "own_code.py:stop"
        model = { name = "own_code.py:Net", width = 4 }
        objective = { name = "own_code.py:loss", scale = 2 }
        algorithm = { name = "own_code.py:Scaled", factor = 0.5 }
        training = { loop = "own_code.py:loop" }
    """
    said = fedspan("run", experiment(text, "project/e.toml")).out
    assert load_file("project/result/model.safetensors")["bias"].tolist() == [3, 3, 3]
    assert "model of round 1 " in said


def test_a_path_in_a_flag_starts_where_it_was_typed(fedspan):
    rows = "".join(f"{i},{i % 2}\n" for i in range(30))
    write("project/t.csv", f"x,label\n{rows}")
    write("t.csv", f"x,label\n{rows}{rows}")
    file = experiment('rounds = 1\ndata = { source = "t.csv", holdout = 0 }', "project/e.toml")
    fedspan("run", file, "--out", "beside")
    fedspan("run", file, "--out", "typed", "--data", "t.csv")
    assert [Run.load(out).history[0]["samples"] for out in ("beside", "typed")] == [30, 60]


@pytest.mark.slow
def test_the_command_trains_what_python_trains(fedspan):
    file = experiment('data = "digits"')
    flags = "--model logistic --clients 3 --partition dirichlet:1 --rounds 2 --lr 0.2 --seed 4"
    fedspan("run", file, *flags.split(), "--batch-size", 64, "--out", "command")
    site = helpers.site("here", Data("digits").split(3, "dirichlet:1", seed=4))
    training = Training(lr=0.2, batch_size=64)
    expected = helpers.train([site], "logistic", rounds=2, training=training, seed=4)
    helpers.assert_same_bits(Run.load("command").model, expected.model)
    saved = json.loads(Path("command/experiment.json").read_text())
    assert saved["format"] == 1 and saved["experiment"]["training"]["lr"] == 0.2


def test_the_reference_names_every_key_and_its_examples_are_valid():
    page = (Path(__file__).parents[2] / "docs/reference/experiments.md").read_text()
    keys = [*Experiment.model_fields, *SiteTable.model_fields, *DataTable.model_fields]
    assert [key for key in keys if f"`{key}`" not in page] == []
    arguments = inspect.signature(Federation.train).parameters.keys() - {
        "self",
        "resume",
        "accept_changes",
    }
    assert arguments <= Experiment.model_fields.keys()
    assert inspect.signature(Site).parameters.keys() == SiteTable.model_fields.keys()
    write("loaders.py", "def patients(): ...")
    write("net.py", "def Net(width): ...\ndef train_one_round(): ...")
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert [plan(text).rounds for text in examples] == [20, 10, 10]


def test_an_algorithms_rate_may_be_a_function_in_a_file():
    write("rates.py", "def halving(round):\n    return 0.5**round\n")
    built = plan(
        'data = "digits"\nalgorithm = { name = "fedadam", server_lr = "rates.py:halving" }'
    )
    assert built.algorithm.server_lr(3) == 0.125


def test_data_may_be_given_once_for_each_site():
    a, b = plan(endpoints=[A, B], data=["/a.csv", "/b.csv"], label="y").sites
    assert (a.data, b.data) == (Data("/a.csv", label="y"), Data("/b.csv", label="y"))
    [here] = plan(data=["a.csv", "b.csv"]).sites
    assert here.data == [Data("a.csv"), Data("b.csv")]
    with pytest.raises(FedspanError, match="3 times for 2 sites"):
        plan(endpoints=[A, B], data=["/a", "/b", "/c"])
    with pytest.raises(FedspanError, match="--data-root"):
        plan(endpoints=[A, B], data=["MNIST"], root=["/a", "/b"])


def test_a_data_option_beside_a_sites_data_is_shown_its_place():
    with pytest.raises(FedspanError, match=re.escape('data = { source = "...", label = ... }')):
        plan('[[sites]]\nname = "a"\ndata = "a.csv"\nlabel = "y"')


@pytest.mark.parametrize(
    "text",
    [
        "[model" + ".a" * 2000 + "]",
        "a" + ' . "b\\"".\'c\'' * 15_000 + " = 1",
        "a = " + ("{b" + ".c" * 20 + " = ") * 100 + "1" + "}" * 100,
    ],
    ids=["header", "key", "inline"],
)
def test_deep_keys_are_refused_by_the_files_name(text):
    Path("deep.toml").write_text(text)
    with pytest.raises(FedspanError, match=r"deep\.toml is nested more than 32 deep"):
        read_experiment(Path("deep.toml"))
