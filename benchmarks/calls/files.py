"""Samples of other kinds than tables. To read is to open, scale and go through a shuffled epoch."""

import json
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import soundfile
import soxr
import torch
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from benchmarks.calls import case
from benchmarks.ratios import site
from endpoint_functions import data
from endpoint_functions.data.loading import forget
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, Training

BATCH = 64
WORDS = np.array([f"w{number:x}" for number in range(5000)] + ["naïve", "37,5°C", "x-ray"], object)
PICTURE = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])
random = np.random.default_rng(2)


def reading(source, objective="classification", **options):
    given, goal = Data(source, **options), as_objective(objective)

    def read():
        forget()
        schema = data.agree_schema({"here": survey([given], goal)["summary"]}, goal, {})
        for part in data.load(given, schema, goal, torch.device("cpu")):
            sum(1 for _ in part.batches(torch.randperm(len(part)).split(BATCH)))

    return read


def epoch(samples, **options):
    return sum(1 for _ in DataLoader(samples, BATCH, shuffle=True, **options))


def shuffled(inputs):
    return sum(len(inputs[batch]) for batch in torch.randperm(len(inputs)).split(BATCH))


def standard(array):
    inputs = torch.from_numpy(array).float()
    return (inputs - inputs.mean(0)) / inputs.std(0)


def trained(model, source, **options):
    federation = Federation([site("a", Data(source, **options))])
    return federation.train(model, rounds=1, training=Training(steps=1), evaluate_every=None)


def chances(run, batches):
    with torch.no_grad():
        return [run.model(batch).softmax(1).tolist() for batch in batches]


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def photo():
    coarse = Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8))
    return coarse.resize(tuple(random.integers(100, 200, 2).tolist()))


def sentences(count, words):
    rows = WORDS[random.zipf(1.2, (count, 2 * words)) % len(WORDS)]
    return [" ".join(row[: random.integers(3, 2 * words)]) + "." for row in rows]


@cache
def images(count):
    """Of mixed sizes, modes and formats."""
    for n in range(count):
        name = f"images-{count}/class {n % 3}/{n}.{'JPG' if n % 8 else 'png'}"
        photo().convert("RGB" if n % 5 else "L").save(made(name))
    return f"images-{count}"


@cache
def arrays(count):
    x, y = random.normal(size=(count, 200)).astype(np.float32), random.integers(5, size=count)
    np.savez(f"arrays-{count}.npz", x=x, y=y)
    with h5py.File(f"arrays-{count}.h5", "w") as file:
        file.create_dataset("x", data=x, compression="lzf")
        file["y"] = y
    return f"arrays-{count}"


@cache
def notes(count):
    table = {"text": sentences(count, 40), "label": random.choice(["mild", "severe"], count)}
    pd.DataFrame(table).to_csv(f"notes-{count}.csv", index=False)
    return f"notes-{count}.csv"


def hashed(path):
    texts, words = pd.read_csv(path).text, HashingVectorizer(n_features=2**14, dtype=np.float32)
    for start in range(0, len(texts), BATCH):
        yield torch.from_numpy(words.transform(texts[start : start + BATCH]).toarray())


def as_tokens(text):
    return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).astype(np.int64))


@case("read an image folder", 60, 1000)
def image_folder(count):
    return reading(images(count), size=64), lambda: epoch(
        datasets.ImageFolder(images(count), PICTURE)
    )


@case("`describe` an image folder", 60, 1000)
def describe_images(count):
    def theirs():
        folder = datasets.ImageFolder(images(count))
        return pd.DataFrame([(*one.size, np.mean(one), label) for one, label in folder]).describe()

    return Federation([site("a", images(count))]).describe, theirs


@case("`predict` for images", 60, 1000)
def predict_images(count):
    run, folder = trained("logistic", images(60), size=64), images(count)
    return lambda: run.predict(folder), lambda: chances(
        run, (inputs for inputs, _ in DataLoader(datasets.ImageFolder(folder, PICTURE), BATCH))
    )


@cache
def voc(count):
    root = f"voc-{count}/VOCdevkit/VOC2012"
    box = "<bndbox><xmin>9</xmin><ymin>9</ymin><xmax>60</xmax><ymax>70</ymax></bndbox>"
    for n in range(count):
        (image := photo()).save(made(f"{root}/JPEGImages/{n}.jpg"))
        mask = Image.fromarray(random.integers(0, 3, (4, 4), np.uint8)).resize(image.size, 0)
        mask.save(made(f"{root}/SegmentationClass/{n}.png"))
        found = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("cat", "dog"))
        size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
        notes = f"<annotation><filename>{n}.jpg</filename>{size}{found}</annotation>"
        Path(made(f"{root}/Annotations/{n}.xml")).write_text(notes)
    for task in ("Main", "Segmentation"):
        Path(made(f"{root}/ImageSets/{task}/train.txt")).write_text(
            "\n".join(map(str, range(count)))
        )
    return root


@case("read images with masks", 40, 600)
def masks(count):
    def as_mask(image):
        return torch.from_numpy(np.array(image.resize((64, 64), 0))).long()

    ways = {"transform": PICTURE, "target_transform": as_mask}
    return reading(voc(count), "segmentation", size=64), lambda: epoch(
        datasets.VOCSegmentation(f"voc-{count}", **ways)
    )


@case("read images with boxes", 40, 600)
def boxes(count):
    return reading(voc(count), "detection"), lambda: epoch(
        datasets.VOCDetection(f"voc-{count}", transform=transforms.ToTensor()), collate_fn=list
    )


@case("read `.npz` arrays", 1000, 50_000)
def npz(count):
    path = f"{arrays(count)}.npz"
    return reading(path), lambda: shuffled(standard(np.load(path)["x"]))


@case("read HDF5", 1000, 50_000)
def hdf5(count):
    path = f"{arrays(count)}.h5"
    return reading(path), lambda: shuffled(standard(h5py.File(path)["x"][:]))


@case("`predict` for an array", 1000, 50_000)
def predict_array(count):
    run, inputs = trained("mlp", f"{arrays(1000)}.npz"), np.load(f"{arrays(count)}.npz")["x"]
    return lambda: run.predict(inputs), lambda: chances(run, standard(inputs).split(1024))


@case("read a `Dataset` of your own", 1000, 50_000)
def dataset(count):
    own = Subset(TensorDataset(torch.randn(count, 20), torch.arange(count) % 5), range(count))
    return reading(own), lambda: epoch(own)


@case("read sound clips", 40, 600)
def clips(count):
    paths = [Path(made(f"clips-{count}/word{n % 3}/{n}.wav")) for n in range(count)]
    for n, path in enumerate(paths):
        rate = 16_000 if n % 4 else 44_100
        soundfile.write(path, random.normal(0, 0.1, int(rate * random.uniform(0.6, 1))), rate)
    bands, window = torch.rand(40, 201), torch.hann_window(400)

    def spectrograms(batch):
        sounds = (soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in batch)
        padded = pad_sequence(list(map(torch.from_numpy, sounds)), batch_first=True)
        power = torch.stft(padded, 400, 160, window=window, return_complex=True).abs() ** 2
        return (bands @ power).log()

    return reading(f"clips-{count}", augment=False), lambda: epoch(paths, collate_fn=spectrograms)


@case("`train` on labelled texts", 200, 10_000)
def texts(count):
    federation = Federation([site("a", Data(notes(count), text="text"))])
    training = Training(batch_size=BATCH)

    def theirs():
        model = torch.nn.Linear(2**14, 2)
        for inputs in hashed(notes(count)):
            model(inputs).sum().backward()

    return lambda: federation.train("logistic", rounds=1, training=training), theirs


@case("`predict` for texts", 200, 10_000)
def predict_texts(count):
    run, path = trained("logistic", notes(200), text="text"), notes(count)
    return lambda: run.predict(path), lambda: chances(run, hashed(path))


@case("read text files", 10, 1000)
def text_files(count):
    paths = [Path(made(f"texts-{count}/{n}.txt")) for n in range(count)]
    for path in paths:
        path.write_text("\r\n".join(sentences(60, 20)))

    def theirs():
        return epoch(as_tokens("".join(path.read_text() for path in paths)).unfold(0, 128, 128))

    return reading(f"texts-{count}", "causal_lm"), theirs


@case("read a file of tokens", 1000, 50_000)
def tokens(windows):
    random.integers(0, 256, windows * 128, np.uint16).tofile(path := f"tokens-{windows}.bin")

    def theirs():
        stored = np.memmap(path, np.uint16, "r").reshape(-1, 128)
        return epoch(stored, collate_fn=lambda rows: torch.tensor(np.array(rows, np.int64)))

    return reading(path, "causal_lm"), theirs


@case("read chats", 100, 5000)
def chats(count):
    turns, path = iter(sentences(4 * count, 15)), Path(f"chats-{count}.jsonl")
    roles = ["user", "assistant"] * 2
    rows = ([{"role": role, "content": next(turns)} for role in roles] for _ in range(count))
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))

    def batch(rows):
        lines = [[as_tokens(f"{m['role']}: {m['content']}\n") for m in row] for row in rows]
        labels = [[own if n % 2 else own * 0 - 100 for n, own in enumerate(row)] for row in lines]
        return [pad_sequence(list(map(torch.cat, part)), True) for part in (lines, labels)]

    return reading(path, "causal_lm", messages="messages"), lambda: epoch(
        pd.read_json(path, lines=True).messages.tolist(), collate_fn=batch
    )
