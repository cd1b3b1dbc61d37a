"""A frozen base in four bits, against what transformers and peft make of the same files."""

import shutil
from pathlib import Path

import pytest
import torch

from orchestrator import Data, Federation, FedspanError, Model, Run, Training
from tests.helpers import assert_same_bits, site, train
from tests.workloads.test_instructions import COLUMNS, PAIRS, pairs, saved

pytestmark = pytest.mark.slow


def llama(dtype):
    import transformers

    tokenizer = saved("lm")[1]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained("lm")
    return tokenizer


@pytest.mark.parametrize(("dtype", "asked"), [(torch.float32, "float32"), (torch.bfloat16, "auto")])
def test_an_adapter_on_it_learns_resumes_and_generates_the_same_in_peft(dtype, asked):
    import peft
    import transformers

    tokenizer, data = llama(torch.bfloat16), Data(pairs(), **COLUMNS)
    model = Model("lm", pretrained=True, lora=4, quantize="nf4", dtype=asked)
    sites = [site("a", data)]
    options = {"objective": "causal_lm", "training": Training(optimizer="adam", lr=0.02, steps=5)}
    run = train(sites, model, rounds=2, test=data, **options)
    assert run.history[1]["train_loss"] < run.history[0]["train_loss"]
    train(sites, model, out="run", **options)
    train(sites, model, out="run", rounds=2, resume=True, **options)
    assert_same_bits(Run.load("run").model, run.model)
    with Federation(sites) as federation:
        at_site = federation.evaluate(run.model, on="all")["test_loss"]
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert at_site == pytest.approx(run.history[1]["test_loss"], abs=tolerance)

    folder = Path(run.export("exported"))
    assert (folder / "adapter_config.json").exists()
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=packing
    )
    prompt = tokenizer(PAIRS[0][0], return_tensors="pt")
    theirs, own = (each(**prompt).logits for each in (loaded, run.model))
    torch.testing.assert_close(theirs, own, atol=tolerance, rtol=0)
    if dtype == torch.float32:
        assert torch.equal(*(m.generate(**prompt, max_new_tokens=5) for m in (loaded, run.model)))


def test_a_site_holds_half_a_byte_for_each_weight_of_a_layer():
    llama(torch.bfloat16)

    def loop(model, batches, optimizer):
        sizes = {own.nbytes for name, own in model.named_parameters() if "mlp." in name}
        assert sizes == {64 * 64 // 2}

    model = Model("lm", pretrained=True, lora=4, quantize="nf4")
    sites = [site("a", Data(pairs(), **COLUMNS))]
    train(sites, model, objective="causal_lm", training=Training(loop=loop))


def test_the_orchestrator_unpacks_no_base_until_the_model_is_asked_for(monkeypatch):
    from orchestrator.results import trained_model

    llama(torch.bfloat16)
    built, build = [], trained_model.build
    monkeypatch.setattr(trained_model, "build", lambda *own: built.append(1) or build(*own))
    model = Model("lm", pretrained=True, lora=4, quantize="nf4")
    run = train([site("a", Data(pairs(), **COLUMNS))], model, objective="causal_lm", out="run")
    assert not built and not run.events
    expected = Run.load("run").model
    shutil.rmtree("run")
    monkeypatch.chdir("lm")
    assert_same_bits(run.model, expected)


@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"quantize": "int8", "lora": 2}])
def test_only_a_frozen_base_is_packed(options):
    saved("lm")
    with pytest.raises(FedspanError, match="packs the frozen base"):
        train([site("a", Data(pairs(), **COLUMNS))], Model("lm", **options), objective="causal_lm")
