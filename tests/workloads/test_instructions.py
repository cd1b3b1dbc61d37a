"""Prompts with responses, and chats. Expected tokens and losses come from transformers itself."""

import json
from pathlib import Path

import pytest
import torch

from orchestrator import Data, FedspanError, Model, Run, Training
from tests.data.opening import read, write
from tests.helpers import site, train
from tests.workloads import samples
from tests.workloads.test_language_models import opened

PAIRS = [("What follows 3?", " It is 4."), ("Say\nnothing:", "No.")]
COLUMNS = {"prompt": "question", "response": "answer", "holdout": 0}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi there"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Bye now"},
]
TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ CONTENT }}{{ CLOSE }}\n{% endfor %}"
ASK = "{% if add_generation_prompt %}<assistant>\n{% endif %}"
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}


def template(content="m.content", close="eos_token"):
    return "{{ bos_token }}" + TURNS.replace("CONTENT", content).replace("CLOSE", close) + ASK


def records(rows, name="a.jsonl"):
    return write(Path(name), "".join(json.dumps(row) + "\n" for row in rows))


def pairs(rows=PAIRS):
    return records({"question": question, "answer": answer} for question, answer in rows)


def saved(folder="lm", chat_template=None, kind="gpt2"):
    """A tiny model and a tokenizer that merges letters, as `save_pretrained` writes them."""
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [*map("".join, PAIRS), *(message["content"] for message in CHAT)]
    backend.train_from_iterator(texts, 300, 1, False, ["<pad>", "</s>", "<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>" if kind == "t5" else "<s> $A", special_tokens=[("</s>", 1), ("<s>", 2)]
    )
    named = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        chat_template=chat_template,
        **named,
    )
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 160, "bos_token_id": 2}
    if kind == "t5":
        sizes = T5 | {"decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, eos_token_id=1, **sizes)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model, tokenizer


def learned(batch, tokenizer):
    return [tokenizer.decode(row[row >= 0]) for row in batch["labels"]]


def assert_pooled_loss(found, objective, built, model, rows):
    """`rows` are (input_ids, labels). transformers gives each row's mean."""
    total = count = 0
    for tokens, labels in rows:
        counted = sum(label >= 0 for label in labels)
        total += counted * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
        count += counted
    assert objective.loss(built, found.whole()).item() == pytest.approx(total / count, rel=1e-5)
    singly = [
        objective.measure(built, found.train[0].take(row)) for row in torch.arange(2).split(1)
    ]
    assert sum(counts["count"] for counts in singly) == count
    assert sum(counts["loss"].item() for counts in singly) == pytest.approx(total, rel=1e-5)


def test_bytes_learn_only_the_response_and_its_end():
    rows = [["Add", "1 2", "3"], ["Hi", "", "é"]]
    table = samples.table("a.csv", ["task", "input", "output"], rows)
    data = Data(table, prompt=["task", "input"], response="output", holdout=0)
    batch = read(data, objective="causal_lm").whole()

    def numbers(text):
        return [byte + 4 for byte in text.encode()]

    assert batch["input_ids"].tolist() == [
        [3, *numbers("Add\n1 23"), 3],
        [3, *numbers("Hié"), 3, 0, 0, 0, 0],
    ]
    assert batch["labels"].tolist() == [
        [-100] * 8 + [*numbers("3"), 3],
        [-100] * 3 + [*numbers("é"), 3] + [-100] * 4,
    ]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_chat_without_a_template_is_lines_of_roles(form):
    if form == "csv":
        samples.table("a.csv", ["chat"], [[json.dumps(CHAT)]])
    elif form == "jsonl":
        records([{"chat": CHAT}])
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"chat": [CHAT]}), "a.parquet")
    batch = read(Data(f"a.{form}", messages="chat", holdout=0), objective="causal_lm").whole()
    shown = {
        name: "".join("|" if number == 3 else chr(number - 4) for number in row[0] if number > 2)
        for name, row in batch.items()
    }
    assert shown["labels"] == " Hi there| Bye now|"
    assert shown["input_ids"] == (
        "|system: Be brief.\nuser: Hi\nassistant: Hi there|user: Bye\nassistant: Bye now|"
    )


@pytest.mark.slow
def test_the_loss_of_responses_is_what_transformers_computes():
    model, tokenizer = saved(chat_template=template())
    rows = []
    for question, answer in PAIRS:
        asked = tokenizer(question).input_ids
        answered = [*tokenizer(answer, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        rows.append((asked + answered, [-100] * len(asked) + answered))
    found = opened(Data(pairs(), **COLUMNS), Model("lm", pretrained=True), "causal_lm")
    assert_pooled_loss(*found, model, rows)


@pytest.mark.slow
def test_a_chat_goes_through_the_template_as_in_transformers():
    marked = (
        "{{ bos_token }}{% for m in messages %}<{{ m.role }}>\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    )
    model, tokenizer = saved(chat_template=template())
    rows = []
    for chat in (CHAT, CHAT[1:3]):
        whole = tokenizer.apply_chat_template(
            chat, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        tokens = whole["input_ids"]
        assert tokens == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
        answers = zip(tokens, whole["assistant_masks"], strict=True)
        rows.append((tokens, [token if is_answer else -100 for token, is_answer in answers]))
    data = Data(records([{"chat": CHAT}, {"chat": CHAT[1:3]}]), messages="chat", holdout=0)
    found = opened(data, Model("lm", pretrained=True), "causal_lm")
    assert learned(found[0].whole(), tokenizer) == ["Hi there</s>Bye now</s>", "Hi there</s>"]
    assert_pooled_loss(*found, model, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (template(close="'<over>'"), ["Hi there<over>\n</s>Bye now<over>\n</s>"]),
        (
            template("m.content if loop.last or m.role != 'assistant' else '...'"),
            ["Hi there</s>", "Bye now</s>"],
        ),
        (template() + "{{ '<think>' if add_generation_prompt }}", ["Hi there</s>Bye now</s>"]),
    ],
    ids=["no end token", "earlier answers dropped", "another opening"],
)
def test_a_sites_template_replaces_the_models_whatever_its_habits(written, expected):
    saved(), (tokenizer := saved("own", written)[1])
    data = Data(records([{"chat": CHAT}]), messages="chat", tokenizer="own", holdout=0)
    found = read(data, objective="causal_lm", model=Model("lm", pretrained=True))
    assert learned(found.whole(), tokenizer) == expected


@pytest.mark.slow
@pytest.mark.parametrize("given", ["name", "module"])
def test_the_loss_of_t5_is_what_transformers_computes(given):
    model, tokenizer = saved(kind="t5")
    rows = [(tokenizer(q).input_ids, tokenizer(text_target=a).input_ids) for q, a in PAIRS]
    found, objective, built = opened(
        Data(pairs(), **COLUMNS), Model("lm", pretrained=True), "causal_lm"
    )
    if given == "module":
        built = type(model).from_pretrained("lm")
        found = read(Data(pairs(), **COLUMNS), objective="causal_lm", model=built)
    assert_pooled_loss(found, objective, built, model, rows)
    chat = read(
        Data(records([{"m": CHAT}]), messages="m"), objective="causal_lm", model=Model("lm")
    )
    assert learned(chat.whole(), tokenizer) == ["Hi there</s>", "Bye now</s>"]
    assert tokenizer.decode(chat.whole()["input_ids"][1]) == (
        "system: Be brief.\nuser: Hi\nassistant: Hi there\nuser: Bye\nassistant:</s>"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        Model("transformers/t5", **T5),
        Model("transformers/gpt2", n_embd=32, n_layer=1, n_head=2, resid_pdrop=0.0),
    ],
    ids=lambda model: model.name,
)
def test_a_trained_model_answers_and_stops(model):
    torch.manual_seed(0)
    answers = {"a": "no", "b": "yes"}
    data = Data(pairs(list(answers.items()) * 4), **COLUMNS)
    training = Training(optimizer="adam", lr=0.01, steps=40)
    train([site("a", data)], model, objective="causal_lm", training=training, rounds=2, out="run")
    network = Run.load("run").model.eval()
    for question, answer in answers.items():
        output = network.generate(torch.tensor([[3, ord(question) + 4]]), max_new_tokens=9)[0]
        assert output.tolist()[1 if "t5" in model.name else 2 :] == [
            *(ord(letter) + 4 for letter in answer),
            3,
        ]


def test_a_sample_that_does_not_fit_is_refused_unless_it_may_be_cut():
    with pytest.raises(
        FedspanError, match=r"1 of its samples.*sample 1\..*window=26.*truncate=True"
    ):
        read(Data(pairs(), window=18, **COLUMNS), objective="causal_lm")
    cut = read(Data(pairs(), window=18, truncate=True, **COLUMNS), objective="causal_lm").whole()
    assert cut["labels"][0].tolist() == [-100] * 16 + [ord(" ") + 4, ord("I") + 4]


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("zq", "list of messages"),
        ([{"speaker": "human", "value": "zq"}], "list of messages"),
        ([{"role": "user", "content": [{"image_url": "zq"}]}], "message 1 has a part that is not"),
        ([CHAT[2] | {"tool_calls": [{"name": "zq", "arguments": "zq"}]}], "call in message 1"),
        ([CHAT[2] | {"tool_calls": ["zq"]}], "call in message 1"),
        ([CHAT[2] | {"weight": 0.5}], "weight of message 1"),
        ([CHAT[2] | {"weight": 0}], "no message is the assistant's"),
        ([{"role": "user", "content": ["zq"]}], "list of messages"),
        (CHAT[:2], "no message is the assistant's"),
        ([{"role": "zq", "content": "zq"}, *CHAT], "role of message 1"),
        ([*CHAT, CHAT[2] | {"zq": 0}], "message 6 has keys beside"),
        ([*CHAT, CHAT[2] | {"content": " "}], "message 6 is an empty answer"),
    ],
)
def test_a_malformed_chat_is_named_and_not_quoted(chat, message):
    data = Data(records([{"chat": CHAT}, {"chat": chat}]), messages="chat")
    with pytest.raises(FedspanError, match=f"row 2, column 'chat': .*{message}") as caught:
        read(data, objective="causal_lm")
    assert "zq" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "objective", "message"),
    [
        ({"prompt": "question"}, "causal_lm", r"prompt=..., response="),
        ({**COLUMNS, "messages": "chat"}, "causal_lm", "or else"),
        ({**COLUMNS, "text": "answer"}, "causal_lm", r"text=...\) does not apply"),
        ({"prompt": "answer", "response": "answer"}, "causal_lm", "Name two"),
        ({"prompt": "question", "response": "blank"}, "causal_lm", "row 1.*is empty"),
        ({"prompt": ["question", "chat"], "response": "answer"}, "causal_lm", "messages="),
        ({"text": "chat"}, "causal_lm", "messages="),
        ({}, "causal_lm", "messages="),
        (COLUMNS, "classification", 'objective="causal_lm"'),
        (COLUMNS, "masked_lm", 'objective="causal_lm"'),
    ],
)
def test_a_wrong_option_gets_the_right_one(options, objective, message):
    def loss():
        row = {"question": "a", "answer": "b", "blank": None, "chat": CHAT}
        found, prepared, model = opened(Data(records([row]), **options), Model("gpt"), objective)
        return prepared.loss(model, found.whole())

    with pytest.raises(FedspanError, match=message):
        loss()


@pytest.mark.slow
def test_a_tuned_distilgpt2_stops_at_the_end_of_its_answer():
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def answer(model, word):
        asked = tokenizer(f"Repeat {word}:", return_tensors="pt")
        output = model.eval().generate(**asked, max_new_tokens=6, do_sample=False)
        return tokenizer.decode(output[0, asked.input_ids.shape[1] :])

    words = ["cat", "dog", "tree", "blue", "milk", "road", "fish", "book"]
    rows = [(f"Repeat {word}:", f" {word}.") for word in words]
    sites = [site("a", Data(pairs(rows), **COLUMNS).split(2))]
    training = Training(optimizer="adamw", lr=3e-3, steps=10, batch_size=4)
    model = Model(name, pretrained=True, lora=8)
    tuned = train(sites, model, objective="causal_lm", training=training, rounds=2).model
    for word in ("house", "river"):
        assert answer(tuned, word) == f" {word}.<|endoftext|>"
        with tuned.disable_adapter():
            assert "<|endoftext|>" not in answer(tuned, word)
