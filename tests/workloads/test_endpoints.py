"""Text and detection over real endpoints, which give the model of a run in this process."""

from pathlib import Path

import pytest
import torch

from orchestrator import Data, Model, Site, Training
from tests.helpers import train
from tests.workloads import networks, samples
from tests.workloads.sites import taking_turns

pytestmark = [pytest.mark.services, pytest.mark.slow, pytest.mark.usefixtures("service")]


def assert_same_there_as_here(endpoints, parts, model, **options):
    options |= {"rounds": 2, "training": Training(lr=0.05, batch_size=4)}
    remote = [Site(f"site{n}", part, endpoint=endpoints[n].id) for n, part in enumerate(parts)]
    there = train(remote, model, **options)
    here = train(taking_turns(parts), model, **options)
    torch.testing.assert_close(there.model.state_dict(), here.model.state_dict())
    assert there.history[1]["test_loss"] == pytest.approx(here.history[1]["test_loss"], rel=1e-4)
    assert there.history[1]["test_loss"] != there.history[0]["test_loss"]


def test_a_hugging_face_model_whose_folder_only_the_orchestrator_has(endpoints):
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *" ".join(samples.MOODS.values()).split(),
    ]
    transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained("small")
    sizes = {"vocab_size": len(words), "dim": 16, "hidden_dim": 16, "n_heads": 2, "n_layers": 1}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.2)
    transformers.DistilBertModel(config).save_pretrained("small")
    data = Data(samples.reviews(Path.cwd() / "reviews.csv", 120), text="text")
    parts = data.split(2, "column:author")
    assert_same_there_as_here(endpoints, parts, Model("small", pretrained=True))


def test_detection_with_voc_at_one_site_and_coco_at_the_other(endpoints):
    parts = [samples.voc(Path.cwd() / "voc", 16), samples.coco(Path.cwd() / "coco", 16)]
    assert_same_there_as_here(endpoints, parts, networks.small_faster_rcnn, objective="detection")
