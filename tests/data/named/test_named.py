import gzip
import hashlib
import inspect
import json
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torchvision.datasets
from sklearn.datasets import load_digits

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, stage
from endpoint_functions.data.named import staging
from endpoint_functions.data.named.catalog import CATALOG
from tests.data import layouts
from tests.data.opening import read, write

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def any_checksum(monkeypatch):
    """Small files cannot have the checksums of the published ones."""
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *_: True)


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_each_set_opens_from_its_own_format_with_no_network(tmp_path, name, offline, any_checksum):
    layouts.LAYOUTS[name](tmp_path)
    objective = "multilabel" if name == "CelebA" else "classification"
    found = read(Data(name, root=tmp_path, holdout=0, normalize=False), objective=objective)
    for split in ["train", "test"] if CATALOG[name].test else ["train"]:
        inputs, targets = found.whole(0, split)
        targets = targets.argmax(1) if name == "CelebA" else targets
        assert targets.tolist()[:2] == [0, 1]
        assert inputs.flatten(1).mean(1).tolist() == pytest.approx(targets.tolist(), abs=0.01)
    assert all(isinstance(each, str) for each in found.schema["classes"])
    assert offline == []


def test_no_image_classification_set_is_left_out():
    others = (
        "Stereo Flying Sintel HD1K Kitti Coco Flickr SBU SBDataset VOC Cityscapes WIDERFace "
        "Kinetics HMDB51 UCF101 MovingMNIST PhotoTour LFWPairs LSUNClass Folder VisionDataset"
    )
    sets = {name for name in torchvision.datasets.__all__ if name[0].isupper()}
    assert {name for name in sets if not any(word in name for word in others.split())} == set(
        CATALOG
    )
    assert set(CATALOG) - set(layouts.LAYOUTS) == {"FakeData"}


@pytest.mark.slow
def test_options_reach_the_constructor(tmp_path):
    layouts.mnist(tmp_path, "EMNIST", ("emnist-digits-train", "emnist-digits-test"))
    assert read(Data("emnist", root=tmp_path, split="digits")).schema["outputs"] == 10
    with pytest.raises(FedspanError, match=r"Unknown value 'digit'.*byclass"):
        read(Data("EMNIST", root=tmp_path, split="digit"))
    fake = read(Data("FakeData", samples=30, image_size=(3, 5, 6), num_classes=2))
    assert (fake.whole()[0].shape, fake.schema["outputs"]) == ((27, 3, 5, 6), 2)


def test_the_digits_are_scikit_learns():
    inputs, targets = read(Data("digits", holdout=0, normalize=False)).whole()
    np.testing.assert_array_equal(inputs[:, 0] * 16, load_digits().images)
    np.testing.assert_array_equal(targets, load_digits().target)


def test_clients_may_hold_different_sets(tmp_path):
    layouts.mnist(tmp_path, "FashionMNIST")
    found = read("digits", Data("Fashion-MNIST", root=tmp_path, size=8))
    assert found.schema["outputs"] == 20
    assert (found.names(0)[:2], found.names(1)) == (["0", "1"], ["T-shirt/top", "Trouser"])
    assert found.whole(0)[0].shape[1:] == found.whole(1)[0].shape[1:] == (1, 8, 8)


@pytest.mark.slow
def test_a_flat_folder_of_gz_files_is_read_in_place_without_torchvision(tmp_path):
    root = tmp_path / "fashion-mnist"
    for file, content in layouts.mnist_files().items():
        write(root / f"{file}.gz", gzip.compress(content))
    script = (
        "import sys; from endpoint_functions import data, models, objectives\n"
        "goal = objectives.as_objective('classification')\n"
        "from endpoint_functions.data.survey.schema import survey\n"
        "report = survey([data.Data('FashionMNIST', root=sys.argv[1])], goal)\n"
        "schema = models.agree({'a': report['summary']}, goal, 'lenet')\n"
        "models.build_model(models.Model('lenet'), schema, goal)\n"
        "print(report['train'], 'torchvision' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, root], text=True) == "[2] False\n"
    assert len(list(root.iterdir())) == 4


def test_a_cut_file_is_named(tmp_path):
    layouts.mnist(tmp_path, "MNIST")
    file = tmp_path / "MNIST/raw/t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(FedspanError, match="t10k-images-idx3-ubyte is cut short"):
        stage("MNIST", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CIFAR10", "fedspan data stage CIFAR10 --root"),
        ("FashionMNIST", "fedspan data stage FashionMNIST --root"),
        ("ImageNet", "by hand"),
        ("FER2013", "by hand"),
        ("CIFAR11", "Did you mean 'CIFAR10'"),
    ],
)
def test_an_offline_site_is_told_how_to_stage(tmp_path, name, message):
    with pytest.raises(FedspanError, match=message):
        stage(name, str(tmp_path / "root"))


def test_an_archive_copied_by_hand_is_unpacked_offline(tmp_path, offline, any_checksum):
    layouts.LAYOUTS["CIFAR100"](tmp_path / "made")
    members = {f"cifar-100-python/{f.name}": f.read_bytes() for f in tmp_path.glob("made/*/*")}
    write(tmp_path / "root/cifar-100-python.tar.gz", layouts.tar(members, "w:gz"))
    assert stage("cifar100", str(tmp_path / "root")) == tmp_path / "root"
    assert (tmp_path / "root/cifar-100-python/meta").is_file()
    assert offline == []


def test_a_move_that_was_killed_is_finished_by_the_next_worker(tmp_path, offline):
    scratch = staging.scratch(tmp_path, "EuroSAT")
    layouts.LAYOUTS["EuroSAT"](scratch)
    write(scratch / ".complete", "")
    (tmp_path / "eurosat/2750").mkdir(parents=True)
    (scratch / "eurosat/2750/Forest").rename(tmp_path / "eurosat/2750/Forest")
    assert read(Data("EuroSAT", root=tmp_path)).names() == ["Forest", "River"]
    assert not scratch.exists()


def race(url, root, checksums):
    """Runs in a process of its own: four workers want MNIST, and the first dies mid-download."""
    import multiprocessing

    import torchvision.datasets

    from endpoint_functions.data import stage

    torchvision.datasets.MNIST.mirrors = [url]
    torchvision.datasets.MNIST.resources = list(checksums.items())
    fork = multiprocessing.get_context("fork")
    first, *others = (fork.Process(target=stage, args=("MNIST", root)) for _ in range(4))
    first.start()
    input()
    for worker in others:
        worker.start()
    first.kill()
    for worker in others:
        worker.join(120)
    assert [worker.exitcode for worker in others] == [0, 0, 0]


@pytest.mark.slow
def test_racing_workers_download_one_intact_copy(tmp_path, monkeypatch):
    files = {
        f"{name}.gz": gzip.compress(content) for name, content in layouts.mnist_files().items()
    }
    downloads, stalled, finished = Counter(), threading.Event(), threading.Event()

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            name = self.path[1:]
            downloads[name] += 0.5  # torchvision asks twice, first to follow redirects
            if "t10k" in name and downloads[name] == 1 and not stalled.is_set():
                self.wfile.write(files[name][:10])
                stalled.set()
                finished.wait(120)
            else:
                self.wfile.write(files[name])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
        arguments = [f"http://127.0.0.1:{server.server_port}/", str(tmp_path), checksums]
        script = f"{inspect.getsource(race)}\nrace(*{json.dumps(arguments)})"
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as workers:
            assert stalled.wait(120)
            assert not (tmp_path / "MNIST").exists()
            downloads.clear()
            workers.communicate(b"\n", 180)
        finished.set()
        server.shutdown()
    assert workers.returncode == 0
    assert downloads == dict.fromkeys(files, 1)
    assert read(Data("MNIST", root=tmp_path)).names() == ["0", "1"]
    assert not staging.scratch(tmp_path, "MNIST").exists()
