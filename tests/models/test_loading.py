"""The type and the revision in which a Hugging Face model is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from orchestrator import Data, FedspanError, Model, Privacy, Run, Training
from tests.helpers import assert_same_bits, site, train
from tests.workloads.test_instructions import COLUMNS, PAIRS, pairs, records, saved
from tests.workloads.test_language_models import opened

pytestmark = pytest.mark.slow
TRAINING = Training(optimizer="adam", lr=0.02, steps=5)


def checkpoint(dtype, folder="lm", kind="gpt2"):
    model, tokenizer = saved(folder, kind=kind)
    model.to(dtype).save_pretrained(folder)
    return tokenizer


def types(model):
    """Those of its frozen and of its trained parameters."""
    return [
        {weight.dtype for weight in model.parameters() if weight.requires_grad == trained}
        for trained in (False, True)
    ]


def tune(model, **options):
    sites = [site("a", Data(pairs(), **COLUMNS))]
    return train(sites, model, objective="causal_lm", training=TRAINING, **options)


@pytest.mark.parametrize(
    ("options", "frozen", "trained"),
    [
        ({"lora": 2}, torch.bfloat16, torch.float32),
        ({"lora": 2, "dtype": "float32"}, torch.float32, torch.float32),
        ({"lora": 2, "dtype": torch.float16}, torch.float16, torch.float32),
        ({"lora": {"r": 2, "bias": "all"}}, torch.float32, torch.float32),
        ({}, None, torch.float32),
        ({"dtype": "auto"}, None, torch.bfloat16),
    ],
)
def test_only_a_frozen_base_keeps_its_type_unasked(options, frozen, trained):
    checkpoint(torch.bfloat16)
    model = Model("lm", pretrained=True, **options)
    built = opened(Data(pairs(), **COLUMNS), model, "causal_lm")[2]
    assert types(built) == [{frozen} - {None}, {trained}]


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", torch.bfloat16), ("t5", torch.float16)])
def test_a_site_trains_on_the_base_that_transformers_loads(kind, dtype):
    import transformers

    checkpoint(dtype, kind=kind)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    expected = sorted(str(weight.dtype) for weight in auto.from_pretrained("lm").parameters())

    def loop(model, batches, optimizer):
        frozen = (weight for weight in model.parameters() if not weight.requires_grad)
        assert sorted(str(weight.dtype) for weight in frozen) == expected

    model, sites = Model("lm", pretrained=True, lora=2), [site("a", Data(pairs(), **COLUMNS))]
    train(sites, model, objective="causal_lm", training=Training(loop=loop))


def test_an_adapter_on_a_half_precision_base_learns_resumes_and_is_exported():
    import peft

    tokenizer = checkpoint(torch.bfloat16)
    model = Model("lm", pretrained=True, lora=2)
    whole = tune(model, rounds=2)
    assert whole.history[1]["train_loss"] < whole.history[0]["train_loss"]
    exact = tune(Model("lm", pretrained=True, lora=2, dtype="float32"))
    assert whole.history[0]["train_loss"] == pytest.approx(exact.history[0]["train_loss"], rel=0.01)
    tune(model, out="run")
    tune(model, out="run", rounds=2, resume=True)
    assert_same_bits(Run.load("run").model, whole.model)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(whole.export("exported"))
    asked = tokenizer(PAIRS[0][0], return_tensors="pt")
    assert torch.equal(exported(**asked).logits, whole.model(**asked).logits)


def test_a_run_from_before_types_were_kept_goes_on_in_float32():
    checkpoint(torch.bfloat16)
    model = Model("lm", pretrained=True, lora=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("endpoint_functions.models.freezes_base", lambda lora: False)
        tune(model, out="run")
    assert json.loads(Path("run/run.json").read_text())["schema"]["config"]["dtype"] == "bfloat16"
    assert types(tune(model, out="run", rounds=2, resume=True).model)[0] == {torch.float32}


def test_a_classifiers_head_is_float32_and_its_export_is_merged_without_rounding():
    import transformers

    tokenizer = checkpoint(torch.bfloat16)
    data = Data(records({"text": a, "label": b} for a, b in PAIRS * 4), text="text", holdout=0)
    run = train([site("a", data)], Model("lm", pretrained=True, lora=2), training=TRAINING)
    head = run.model.get_base_model().score.modules_to_save["default"]
    assert (head.weight.dtype, run.model.dtype) == (torch.float32, torch.bfloat16)
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(run.export("out"))
    asked = tokenizer(PAIRS[0][0], return_tensors="pt")
    torch.testing.assert_close(exported(**asked).logits, run.model.float()(**asked).logits)


def test_a_revision_pins_the_weights_and_the_config(monkeypatch, tmp_path):
    repository = tmp_path / "hub/models--lab--lm"
    for name, commit, dtype in (("v1", "1" * 40, torch.float16), ("main", "2" * 40, torch.float32)):
        checkpoint(dtype, name)
        shutil.copytree(name, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pinned = tune(Model("lab/lm", pretrained=True, lora=2, revision="v1"))
    assert_same_bits(Run.load(pinned.folder).model, tune(Model("v1", True, lora=2)).model)
    with pytest.raises(FedspanError, match="hf download lab/lm --revision v2"):
        tune(Model("lab/lm", pretrained=True, revision="v2"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model("lm", dtype="int8"), "dtype is 'float32', 'bfloat16', 'float16' or 'auto'"),
        (Model("lm", revision="v1"), "no revision to pin"),
        (Model("lab/lm", revision=1), "as text, not 1"),
        (Model("gpt", dtype="bfloat16"), "no option 'dtype'"),
    ],
)
def test_what_cannot_hold_is_refused(model, message):
    checkpoint(torch.float32)
    with pytest.raises(FedspanError, match=message):
        tune(model)


def test_a_private_run_takes_a_half_precision_base():
    checkpoint(torch.bfloat16)
    sites = [site("a", Data(pairs(PAIRS * 8), **COLUMNS))]
    model, privacy = Model("lm", pretrained=True, lora=2), Privacy(epsilon=8, delta=1e-3)
    training = Training(batch_size=4, steps=2)
    run = train(sites, model, objective="causal_lm", training=training, privacy=privacy)
    assert types(run.model) == [{torch.bfloat16}, {torch.float32}]
    assert all(weight.any() for name, weight in run.model.named_parameters() if "lora_B" in name)
