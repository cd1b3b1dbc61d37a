"""An export's own card gives the run's predictions, where there is no fedspan."""

import csv
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Data, FedspanError, Model, Run, Training
from orchestrator.algorithms import Alone
from tests.helpers import blobs, site, train
from tests.results import animals
from tests.results.colleague import Colleague
from tests.workloads import networks, samples

pytestmark = pytest.mark.slow

ADAM = Training(optimizer="adam", lr=0.02, batch_size=8)
TEXTS = ["It goes WOOF, bark!", "", "purr " * 300, "the superb warm café"]


@pytest.fixture(scope="module")
def colleague(tmp_path_factory):
    colleague = Colleague(tmp_path_factory.mktemp("libraries"))
    yield colleague
    colleague.close()


def trained(data, model="logistic", **options):
    return train([site("a", data)], model, **{"training": ADAM} | options)


def assert_alike(theirs, ours):
    if isinstance(ours, torch.Tensor):
        ours = ours.tolist()
    if isinstance(ours, dict):
        assert theirs.keys() == ours.keys() - {"sample"}
        for key in theirs:
            assert_alike(theirs[key], ours[key])
    elif isinstance(ours, list):
        for pair in zip(theirs, ours, strict=True):
            assert_alike(*pair)
    elif isinstance(ours, str):
        assert theirs == ours
    else:
        assert theirs == pytest.approx(ours, rel=1e-4, abs=1e-5)


def assert_hands_over(colleague, run, listed, source=None, **beside):
    """`beside` has the files that the card asks for."""
    folder = run.export("export")
    card = (folder / "README.md").read_text()
    for name in re.findall(r'samples = \["(\w+\.\w+)"\]', card):
        shutil.copy(listed[0], folder / name)
    for name, file in beside.items():
        shutil.copy(file, folder / name)
    both = "[predict(listed), predict(listed[:1])]"
    printed, (all_of_them, first) = colleague.follows_the_card(folder, both, listed=listed)
    assert "'prediction'" in printed
    ours = run.predict(listed if source is None else source)
    assert_alike(all_of_them, ours)
    assert_alike(first, ours[:1])
    return card


def files(pattern, count=5):
    return [str(path.resolve()) for path in sorted(Path().glob(pattern))[::7][:count]]


def test_a_table_with_gaps_new_categories_and_another_order(colleague):
    run = trained(animals.rows("all"), Model("mlp", hidden=4), rounds=2)
    lines = [["Red", "", "19.5"], ["white", "0.3", "NA"], ["", "?", "0"], [" tabby", "-1", "1e1"]]
    with samples.table("new.csv", ["Coat", "Age", "Weight"], lines).open() as file:
        card = assert_hands_over(colleague, run, list(csv.DictReader(file)), "new.csv")
    assert "| a | {samples} | {test_samples} |".format(**run.history[-1]) in card
    assert f"| test accuracy | {run.history[-1]['test_accuracy']:.1%} |" in card
    assert "2 rounds of FedAvg" in card
    script = Path("export/predict.py").read_text()
    assert not re.search("pyarrow|PIL|def agree|orchestrator|endpoint_functions", script)


def test_a_date_is_one_category_however_it_was_saved(colleague):
    days = pd.to_datetime(["2020-01-01", "2020-01-02"] * 40)
    table = pd.DataFrame({"day": days, "visit": days + pd.Timedelta(hours=9), "label": [0, 1] * 40})
    table.to_csv("days.csv", index=False)
    table.to_json("days.json", orient="records", date_format="iso")
    table.to_parquet("days.parquet")
    sites = [site(ending, f"days.{ending}") for ending in ("csv", "json", "parquet")]
    run = train(sites, "logistic", training=ADAM)
    assert run.schema["shape"] == [4]
    ours = run.predict("days.csv")
    assert all(run.predict(source) == ours for source in ("days.json", "days.parquet", table))
    then = "predict(__import__('pandas').read_parquet('../days.parquet'))"
    assert_alike(colleague.follows_the_card(run.export("export"), then)[1], ours)


def test_arrays_and_several_targets_in_their_own_units(colleague):
    x = np.random.default_rng(0).normal(50, 9, (40, 3))
    np.savez("a.npz", x=x, y=1000 * x[:, :2])
    assert_hands_over(colleague, trained("a.npz", objective="regression"), x[:5].tolist())


def test_images_of_other_sizes_and_colours(colleague):
    run = trained(animals.pictures("all"), "lenet")
    for number, (image, *_) in enumerate(samples.scenes(3, side=40)):
        image.convert(["RGB", "L", "RGBA"][number]).resize((40, 30)).save(f"new{number}.png")
    assert_hands_over(colleague, run, [str(Path(f"new{n}.png").resolve()) for n in range(3)])


def test_tags_of_deep_grey_images(colleague):
    run = trained(Data(samples.findings("scans", 30), group="patient"), objective="multilabel")
    assert_hands_over(colleague, run, files("scans/images/*"))


def test_hashed_words(colleague):
    assert_hands_over(colleague, trained(animals.texts("all")), TEXTS)


def test_word_vectors(colleague):
    options = {"text": "text", "embeddings": samples.word_vectors("vectors.txt")}
    run = trained(Data(samples.reviews("reviews.csv", 60), **options))
    source = Data(samples.table("new.csv", ["n", "text"], enumerate(TEXTS[2:])), **options)
    assert_hands_over(colleague, run, TEXTS[2:], source, **{"vectors.txt": "vectors.txt"})


def test_clips(colleague):
    assert_hands_over(colleague, trained(animals.clips("all", count=30)), files("all/*/*"))


def test_speech(colleague):
    model = Model("deepspeech", width=8, layers=1)
    still = Training(lr=0.0)  # a few steps would teach it to say nothing
    run = trained(
        samples.common_voice("v", 24), model, objective="speech_recognition", training=still
    )
    assert_hands_over(colleague, run, files("v/clips/*"))
    assert any(row["prediction"] for row in run.predict("v/clips"))


def test_masks(colleague):
    run = trained(samples.voc("voc", 24), networks.small_segmenter, objective="segmentation")
    assert_hands_over(colleague, run, files("voc/JPEGImages/*"))


def test_a_torchvision_detector(colleague):
    options = {"box_score_thresh": 0.0, "rpn_post_nms_top_n_test": 2, "rpn_post_nms_top_n_train": 2}
    model = Model("fasterrcnn_mobilenet_v3_large_320_fpn", rpn_score_thresh=0.0, **options)
    training = Training(lr=0.0, steps=1, batch_size=2)
    run = trained(samples.voc("voc", 24), model, objective="detection", training=training)
    assert_hands_over(colleague, run, files("voc/JPEGImages/*", 1))
    assert run.predict(files("voc/JPEGImages/*", 1))[0]["prediction"]


def test_a_dataset_of_whole_numbers(colleague):
    tokens = torch.arange(60).view(20, 3) % 7
    model = nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(6, 1))
    run = trained(TensorDataset(tokens, tokens[:, 0] % 2), model)
    assert_hands_over(colleague, run, tokens.tolist(), tokens)


def test_the_program_is_the_model_and_names_no_path_of_ours():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    run = trained(blobs(32), model.double())
    run.model.train()
    file = run.export("export") / "model.pt2"
    assert run.model.training
    inputs = torch.randn(700, 4)
    expected = run.model.eval()(inputs.double())
    torch.testing.assert_close(torch.export.load(file).module()(inputs), expected)
    with zipfile.ZipFile(file) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert str(Path(__file__).parents[2]).encode() not in contents


def test_the_built_in_language_model(colleague):
    model = Model("gpt", width=8, layers=1, heads=2)
    run = trained(Data(samples.stories("s", 20), window=16), model, objective="causal_lm")
    _, scores = colleague.follows_the_card(run.export("export"), "scores(['the cat'])")
    tokens = torch.tensor([[3, *(4 + byte for byte in b"the cat")]])
    torch.testing.assert_close(torch.tensor(scores), run.model(tokens))


def published(folder, kind):
    import tokenizers
    import transformers

    story = (samples.stories("s", 40) / "author0.txt").read_text()
    words = ["<end>", "<unknown>", *sorted(set(story.split()))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>"
    ).save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": len(words)}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    getattr(transformers, kind)(config).save_pretrained(folder)
    return words


@pytest.mark.parametrize("lora", [None, 2])
def test_a_hugging_face_classifier(colleague, lora):
    published("base", "GPT2Model")
    lines = [[f"the {name} {does} .", name] for name, does in samples.SUBJECTS.items()] * 10
    data = Data(samples.table("t.csv", ["text", "label"], lines), text="text")
    run = trained(data, Model("base", pretrained=True, lora=lora))
    assert_hands_over(colleague, run, ["the cat", "dog chases cars . " * 40, "zebra"])
    labels = json.loads(Path("export/config.json").read_text())["id2label"]
    assert list(labels.values()) == sorted(samples.SUBJECTS)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_language_model_generates_in_transformers_and_peft(colleague, lora):
    words = published("base", "GPT2LMHeadModel")
    model = Model("base", pretrained=True, lora=lora)
    run = Run.load(trained(Data("s", window=16), model, objective="causal_lm", rounds=2).folder)
    prompt = torch.tensor([[1, 1]])  # the card's words are unknown to this tokenizer
    expected = run.model.generate(input_ids=prompt, max_new_tokens=20)
    printed, logits = colleague.follows_the_card(run.export("export"), "model(**prompt).logits")
    assert printed.split() == [words[number] for number in expected[0] if number > 1] != []
    torch.testing.assert_close(torch.tensor(logits), run.model(prompt).logits)
    assert Path("export/model.safetensors").exists() == (lora is None)


@pytest.mark.parametrize(
    ("lora", "is_merged"),
    [
        ({"modules_to_save": ["lm_head"]}, False),
        ({"use_dora": True, "bias": "all"}, False),
        ({"init_lora_weights": "pissa_niter_2"}, True),
        ({"init_lora_weights": "pissa_niter_2", "modules_to_save": ["lm_head"]}, True),
    ],
)
def test_any_adapter_loads_as_the_runs_model(colleague, lora, is_merged):
    published("base", "GPT2LMHeadModel")
    model = Model("base", pretrained=True, lora={"r": 2} | lora)
    run = trained(Data("s", window=16), model, objective="causal_lm")
    folder = run.export("export")
    _, logits = colleague.follows_the_card(folder, "model(**prompt).logits")
    expected = run.model(torch.tensor([[1, 1]])).logits
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)
    assert (folder / "model.safetensors").exists() == is_merged
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_what_would_load_as_another_model_is_refused():
    published("base", "GPT2LMHeadModel")
    run = trained(Data("s", window=16), Model("base", pretrained=True), objective="causal_lm")
    run.model.lm_head.register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(FedspanError, match="would not be this model: loaded again, its outputs"):
        run.export("export")
    assert not list(Path().glob("*export*"))


def test_the_next_export_removes_what_a_killed_one_left():
    for name in (".a[1]-0123abcd", ".a[1]-notes", ".b-0123abcd"):
        Path(name, "part").mkdir(parents=True)
    trained(blobs(16)).export("a[1]")
    assert sorted(map(str, Path().glob(".*-*"))) == [".a[1]-notes", ".b-0123abcd"]


def test_the_head_trains_beside_other_modules_to_save(colleague):
    published("base", "GPT2Model")
    lines = [[f"the {name} {does} .", name] for name, does in samples.SUBJECTS.items()] * 4
    data = Data(samples.table("t.csv", ["text", "label"], lines), text="text")
    run = trained(data, Model("base", pretrained=True, lora={"r": 2, "modules_to_save": ["ln_f"]}))
    model = Run.load(run.folder).model.base_model.model
    for part in (model.score, model.transformer.ln_f):
        assert not torch.equal(part.modules_to_save.default.weight, part.original_module.weight)
    assert_hands_over(colleague, run, ["the cat"])


@pytest.mark.parametrize("chat", [False, True])
def test_a_tuned_model_is_asked_as_it_was_taught_and_stops(colleague, chat):
    published("base", "GPT2LMHeadModel")
    turn = "{{ m.content }} {{ '<end> ' if loop.index is even else 'the ' }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    Path("base/chat_template.jinja").write_text(template)
    turns = [{"role": "user", "content": "Some text"}, {"role": "assistant", "content": "owl"}]
    record = {"messages": turns} if chat else {"prompt": "Some text", "response": "owl"}
    Path("a.jsonl").write_text(f"{json.dumps(record)}\n" * 40)
    data = Data("a.jsonl", **{column: column for column in record})
    run = trained(data, Model("base", pretrained=True), objective="causal_lm", rounds=6)
    _, tokens = colleague.follows_the_card(run.export("export"), "tokenizer.decode(tokens[0])")
    assert tokens == f"<unknown> <unknown> {'the ' if chat else ''}owl <end>"


def test_an_encoder_decoder_that_reads_bytes(colleague):
    data = Data(samples.table("a.csv", ["q", "a"], [["hi", "ho"]] * 20), prompt="q", response="a")
    model = Model("transformers/t5", d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    run = trained(data, model, objective="causal_lm")
    _, tokens = colleague.follows_the_card(run.export("export"), "generate(['hi'])")
    prompt = torch.tensor([[3, *(4 + byte for byte in b"hi")]])
    assert tokens == run.model.generate(prompt, max_new_tokens=20).tolist()


def test_a_clients_own_model(colleague):
    run = train([site("a", blobs(30)), site("b", blobs(30, 1))], "logistic", algorithm=Alone())
    with pytest.raises(FedspanError, match=r"Choose one with client=.*'a', 'b'"):
        run.export("export")
    folder = run.export("export", client="b")
    _, theirs = colleague.follows_the_card(folder, "predict([[1.0, 2, 3, 4]])")
    assert_alike(theirs, run.predict(torch.tensor([[1.0, 2, 3, 4]]), client="b"))


def test_names_stay_text_in_the_card(colleague):
    odd = ["[x](http://a.example)", "<b>|```"]
    lines = [[row, odd[row % 2], odd[row % 2]] for row in range(40)]
    run = trained(str(samples.table("t.csv", ["a'\n```", "b", "label"], lines)))
    prose = (run.export("export") / "README.md").read_text().partition("```python")[0]
    assert r"\<b\>\|\`\`\`, \[x\](http\://a.example)" in prose
    assert "'prediction'" in colleague.follows_the_card("export")[0]


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Pinned(nn.Linear):
    def forward(self, x):
        return torch.stack([nn.Linear.forward(self, x[row]) for row in range(len(x))])


@pytest.mark.parametrize("kind", [Branching, Pinned])
def test_a_model_that_cannot_be_traced_is_refused_and_leaves_nothing(kind):
    run = trained(blobs(16), kind(4, 3), out="run")
    with pytest.raises(
        FedspanError, match=r"(cannot follow|not be) this model.*model\.safetensors"
    ):
        run.export("export")
    assert not list(Path().glob("*export*"))


def test_a_folder_with_files_is_not_overwritten():
    run = trained(blobs(16))
    with pytest.raises(FedspanError, match="is not empty"):
        run.export(run.folder)
    Path("empty").mkdir()
    assert (run.export("empty") / "model.pt2").exists()
