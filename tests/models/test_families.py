"""Every model that a library offers builds, and trains all that it is meant to."""

import json
import pickle

import pytest
import torch

from endpoint_functions.models import Model, build_model, hugging_face, needs
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Run, Training
from tests.helpers import site, train
from tests.workloads import samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"hidden_size": 16, "num_hidden_layers": 1}
ATTENTION = SMALL | {"intermediate_size": 16, "num_attention_heads": 2}
TINY = {
    "gemma3": {
        "text_config": ATTENTION | {"num_key_value_heads": 1, "head_dim": 8},
        "vision_config": ATTENTION | {"image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "mamba2": SMALL
    | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
}


@pytest.mark.parametrize("kind", TINY)
def test_a_config_that_is_nested_or_holds_infinity_trains(kind):
    model, data = (
        Model(f"transformers/{kind}", **TINY[kind]),
        Data(samples.stories("s", 20), window=8),
    )
    training = Training(optimizer="adam", lr=0.02, steps=5)
    run = train([site("a", data)], model, objective="causal_lm", rounds=2, training=training)
    assert run.history[1]["test_loss"] < run.history[0]["test_loss"]
    logits = Run.load(run.folder).model(torch.ones(1, 3).long()).logits
    assert logits.shape[2] == run.schema["tokenizer"]["vocabulary"]


def test_the_config_of_every_text_type_reaches_a_site():
    from transformers.models.auto import modeling_auto as auto

    kinds = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }
    tokenizer = {"kind": "bytes", "vocabulary": 260, "pad": 0}
    for kind in sorted(kinds - {"musicgen", "musicgen_melody"}):  # which make sound
        model = Model(f"transformers/{kind}")
        schema = json.loads(json.dumps(needs(model)["schema"])) | {"tokenizer": tokenizer}
        config = hugging_face._config_from(schema["config"])
        hugging_face._fit_tokens(config, schema, model)
        assert config.get_text_config().vocab_size == 260, kind


@pytest.mark.parametrize("name", ["swin_t", "swin_v2_t"])
def test_every_adapter_gets_a_gradient_and_merges_to_the_same(name):
    schema, images = {"shape": [3, 32, 32], "outputs": 2}, torch.rand(2, 3, 32, 32)
    model = build_model(Model(name, lora=2), schema, as_objective("classification")).eval()
    adapters = [own for key, own in model.named_parameters() if "lora_B" in key]
    for adapter in adapters:
        torch.nn.init.normal_(adapter, std=0.02)
    output = model(images)
    output.sum().backward()
    assert len(adapters) >= 52 and all(adapter.grad is not None for adapter in adapters)
    model = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(model.merge_and_unload()(images), output, atol=1e-4, rtol=1e-4)
