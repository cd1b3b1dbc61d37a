"""`Training(generate=)`."""

import pytest
import torch
from torch import nn

from endpoint_functions.data.text.tokenizers import START
from orchestrator import Data, Federation, FedspanError, Model, Training
from tests.helpers import blobs, site, small_net, train
from tests.workloads.test_instructions import COLUMNS, PAIRS, pairs, saved


class Reciting(nn.Module):
    """After a question mark it writes one text in bytes, whatever was asked."""

    def __init__(self, text):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        self.register_buffer("text", torch.tensor([4 + byte for byte in text.encode()] + [START]))

    def forward(self, input_ids, attention_mask=None):
        since = (input_ids == 4 + ord("?")).cumsum(1).cumsum(1) - 1
        return nn.functional.one_hot(self.text[since.clamp(0, len(self.text) - 1)], 260).float()


@pytest.mark.parametrize(
    ("most", "exact", "rouge"), [(30, 1 / 3, (1 + 4 / 7 + 0) / 3), (3, 0, (2 / 4 + 2 / 5) / 3)]
)
def test_answers_are_compared_whole_and_by_their_longest_common_words(most, exact, rouge):
    rows = [("Who?", "the cat sat"), ("And who else?", "The big dog sat."), ("Why?", "no")]
    with Federation([site("a", Data(pairs(rows), **COLUMNS))]) as federation:
        training = Training(generate=most)
        model = Reciting("the cat sat")
        found = federation.evaluate(model, objective="causal_lm", training=training, on="all")
    assert (found["test_exact_match"], found["test_rouge_l"]) == pytest.approx((exact, rouge))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_model_that_has_learned_its_answers_writes_them(kind):
    saved("lm", kind=kind)
    still = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) if kind != "t5" else {}
    data, model = Data(pairs(PAIRS), **COLUMNS), Model("lm", pretrained=True, **still)
    training = Training(optimizer="adam", lr=0.02, steps=60, generate=10)
    options = {"objective": "causal_lm", "training": training}
    with Federation([site("a", data)]) as federation:
        before = federation.evaluate(model, on="all", **options)
        (after,) = federation.train(model, rounds=1, test=data, **options).history
    assert before["test_exact_match"] == 0
    assert (after["test_exact_match"], after["test_rouge_l"]) == (1, 1)


def test_data_without_prompts_is_refused_before_round_1():
    with pytest.raises(FedspanError, match="generate needs prompts"):
        train([site("a", blobs(8))], small_net(), training=Training(generate=4))
