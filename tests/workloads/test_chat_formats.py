"""Chats as other tools write them. What a template gives comes from transformers itself."""

import json

import pyarrow.parquet
import pytest

from orchestrator import Data, FedspanError, Model
from tests.data.opening import read
from tests.workloads import samples
from tests.workloads.test_instructions import CHAT, learned, records, saved, template

WEATHER = {"name": "weather", "description": "Now", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
CALLING = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "wet"},
    {"role": "assistant", "content": "Yes"},
]
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
OPENAI = [
    {"role": "user", "content": [{"type": "text", "text": "Rain"}, {"type": "text", "text": "?"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": AS_TEXT}]},
    {"role": "tool", "tool_call_id": "1", "content": "wet"},
    {"role": "assistant", "content": "Yes", "weight": 1, "refusal": None, "annotations": []},
]
SHAREGPT = [
    {"from": "human", "value": "Rain?", "weight": 0.0},
    {"from": "function_call", "value": json.dumps(CALL)},
    {"from": "observation", "value": "wet"},
    {"from": "gpt", "value": "Yes", "weight": None},
]
FORMS = {
    "transformers": {"chat": CALLING, "tools": TOOLS},
    "openai": {"chat": OPENAI, "tools": TOOLS},
    "sharegpt": {"chat": SHAREGPT, "tools": json.dumps([WEATHER])},
}


def as_bytes(path, **columns):
    """Each row's text and what it learns, with | for end-of-text."""
    batch = read(Data(path, holdout=0, **columns), objective="causal_lm").whole()
    return [
        tuple(
            bytes(124 if number == 3 else number - 4 for number in row if number > 2).decode()
            for row in rows
        )
        for rows in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_tool_calls_without_a_template_are_lines_of_json(form):
    call = '{"name": "weather", "arguments": {"city": "Köln"}}'
    text = f"|tools: [{json.dumps(WEATHER)}]\nuser: Rain?\nassistant: {call}|"
    assert as_bytes(records([FORMS[form]]), messages="chat") == [
        (f"{text}tool: wet\nassistant: Yes|", f" {call}| Yes|")
    ]


def test_parquet_adds_no_arguments_to_a_call():
    other = [{"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": {"day": 1}}}]}]
    rows = [{"chat": CALLING}, {"chat": other}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert as_bytes("a.parquet", messages="chat") == as_bytes(records(rows), messages="chat")


def test_a_weight_of_zero_and_a_trl_prompt_are_read_and_not_learned():
    text = "|system: Be brief.\nuser (ann): Hi\nassistant: Hi there|user: Bye\nassistant: Bye now|"
    chat = [CHAT[0], CHAT[1] | {"name": "ann"}, *CHAT[2:]]
    unlearned = CHAT[2] | {"weight": 0}
    weighted = records([{"chat": [*chat[:2], unlearned, *chat[3:], unlearned], "tools": "a saw"}])
    assert as_bytes(weighted, messages="chat") == [(text, " Bye now|")]
    samples.table("a.csv", ["prompt", "completion"], [[json.dumps(chat[:4]), json.dumps(chat[4:])]])
    rows = [{"prompt": chat[:4], "completion": each} for each in (chat[4:], "Bye now")]
    for path in ("a.csv", records(rows)):
        assert set(as_bytes(path, prompt="prompt", response="completion")) == {(text, " Bye now|")}


def test_an_answer_that_spells_out_a_chat_stays_text():
    answer = json.dumps(CHAT[1:2])
    found = as_bytes(records([{"q": "Write one:", "a": answer}]), prompt="q", response="a")
    assert found == [(f"|Write one:{answer}|", f"{answer}|")]


@pytest.mark.slow
def test_tool_calls_go_through_the_template_as_in_transformers():
    content = "m.content or (m.tool_calls | map(attribute='function') | list | tojson)"
    _, tokenizer = saved(chat_template="{{ tools | tojson }}" + template(content))
    saved("plain", template())
    expected = tokenizer.apply_chat_template(CALLING, tools=TOOLS, return_dict=True)["input_ids"]
    model = Model("lm", pretrained=True, n_positions=400)
    data = Data(records(FORMS.values()), messages="chat", holdout=0)
    batch = read(data, objective="causal_lm", model=model).whole()
    assert batch["input_ids"].tolist() == [expected[:-1]] * 3  # nothing follows the last end
    assert learned(batch, tokenizer) == [f"{json.dumps([CALL], ensure_ascii=False)}</s>Yes</s>"] * 3
    with pytest.raises(FedspanError, match=r"sample 1: .* leaves out a tool call"):
        read(data, objective="causal_lm", model=Model("plain", pretrained=True))
    trl = Data(records([{"p": CHAT[:4], "c": CHAT[4:]}]), prompt="p", response="c", holdout=0)
    batch = read(trl, objective="causal_lm", model=Model("plain", pretrained=True)).whole()
    assert learned(batch, tokenizer) == ["Bye now</s>"]
