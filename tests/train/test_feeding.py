"""What a GPU makes of images itself is what torchvision and Pillow make of them one by one."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from endpoint_functions.data.images import augmentation, jpeg
from endpoint_functions.data.samples import OnDemand
from endpoint_functions.train import loaders
from endpoint_functions.train.private import randomness
from orchestrator import Data, FedspanError, Training
from tests.helpers import site, train
from tests.train.stand_in import act_as_a_gpu

IMAGE = torch.rand(3, 6, 8, generator=torch.Generator().manual_seed(0))
BILINEAR = InterpolationMode.BILINEAR

FEW_OUTCOMES = [
    lambda t: t.RandomHorizontalFlip(0.3),
    lambda t: t.Compose([t.RandomVerticalFlip(), t.Compose([t.CenterCrop(4), t.Grayscale()])]),
    lambda t: t.RandomCrop((6, 7), padding=(1, 0, 0, 2), fill=0.5),
    lambda t: t.RandomCrop((7, 8), padding=1, padding_mode="reflect"),
    lambda t: t.RandomResizedCrop((9, 3), scale=(0.6, 0.8), antialias=True),
    lambda t: t.RandomResizedCrop(4, scale=(0.7, 0.75), antialias=False),
    lambda t: t.RandomResizedCrop(5, scale=(2, 3), ratio=(0.5, 0.7), antialias=True),
    lambda t: t.RandomRotation((25, 25)),
    lambda t: t.RandomRotation((-70, -70), BILINEAR),
    lambda t: t.ColorJitter((1.5, 1.5), (0.6, 0.6), (1.8, 1.8)),
]


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("make", FEW_OUTCOMES)
def test_each_image_gets_one_of_torchvisions_outcomes_as_often(make, version):
    transform, count = make(version), 600
    due = torch.stack([transform(IMAGE) for _ in range(count)]).flatten(1)
    found = augmentation.for_batches(transform)(IMAGE.expand(count, -1, -1, -1))
    assert found.shape[1:] == transform(IMAGE).shape
    distances = torch.cdist(found.flatten(1), due, p=torch.inf)
    assert (distances.amin(1) < 1e-4).float().mean() > 0.99  # a rare one may be in only one
    chances = (distances < 1e-4).float().mean(0)
    due_chances = (torch.cdist(due, due, p=torch.inf) < 1e-4).float().mean(0)
    assert (chances - due_chances).abs().max() < 0.09


def test_ranges_are_drawn_for_each_image():
    brighter = augmentation.for_batches(v2.ColorJitter(0.5))(torch.full((500, 3, 2, 2), 0.5))
    spread = brighter[:, 0, 0, 0].sort().values
    torch.testing.assert_close(spread, torch.linspace(0.25, 0.75, 500), rtol=0, atol=0.04)
    turned = augmentation.for_batches(v2.RandomRotation(30, BILINEAR))(IMAGE.expand(9, -1, -1, -1))
    assert len(turned.unique(dim=0)) == 9


class OwnFlip(v2.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize(
    "other", [v2.Lambda(abs), OwnFlip(), v2.ColorJitter(hue=0.1), v2.RandomRotation(9, expand=True)]
)
def test_any_other_transform_is_left_as_it_is(other):
    assert augmentation.for_batches(v2.Compose([v2.RandomHorizontalFlip(), other])) is None


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def batches_of(request, monkeypatch):
    """Gives the inputs that a GPU trains on, in order, and whether the CPU read any of them."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    take, log = OnDemand.take, Path("taken").absolute()
    monkeypatch.setattr(OnDemand, "take", lambda *given: log.touch() or take(*given))

    def read(data, on_gpu=True, **settings):
        def loop(model, batches, optimizer):
            torch.save([[side.cpu() for side in batch] for batch in batches], f"{log}.pt")

        log.unlink(missing_ok=True)
        training = Training(loop=loop, shuffle=False, batch_size=5, **settings)
        with monkeypatch.context() as patch:
            if on_gpu and request.param != "cuda":
                act_as_a_gpu(patch)
            device = "cuda" if on_gpu and request.param == "cuda" else "cpu"
            train([site("a", data, device=device)], nn.Linear(1, 2), training=training)
        return [
            torch.cat(side) for side in zip(*torch.load(f"{log}.pt"), strict=True)
        ], log.exists()

    return read


def test_small_images_stay_on_the_device_and_are_augmented_there(batches_of):
    pixels = np.random.randint(256, size=(12, 6, 8, 3), dtype=np.uint8)
    np.savez("small.npz", x=pixels, y=np.arange(12) % 2)
    data = Data("small.npz", holdout=0, transform=v2.RandomHorizontalFlip(1), size=4, channels=1)
    (found, used_cpu), (due, _) = batches_of(data), batches_of(data, on_gpu=False)
    torch.testing.assert_close(found, due)
    assert not used_cpu and batches_of(data, loader_workers=0)[1]


def photographs():
    """Smooth ones of several sizes. One is grey, one lies on its side, and one is a PNG."""
    for row in range(16):
        ramp = np.add.outer(np.arange(40 + row), 2 * np.arange(60))[..., None]
        image = Image.fromarray((ramp * [0.5, 0.8, 1] + 4 * row).astype(np.uint8))
        exif = image.getexif()
        exif[0x0112] = 6 if row == 3 else 1
        Path(f"photos/{row % 2}").mkdir(parents=True, exist_ok=True)
        name = f"photos/{row % 2}/{row:02}.{'png' if row == 7 else 'jpg'}"
        image.convert("L" if row == 5 else "RGB").save(name, exif=exif, quality=95)
    transform = v2.Compose([v2.RandomVerticalFlip(1), v2.Resize((20, 24))])
    return Data("photos", holdout=0, transform=transform, size=(20, 24), normalize=False)


def test_photographs_are_decoded_on_the_device(batches_of):
    data = photographs()
    (found, used_cpu), (due, _) = batches_of(data), batches_of(data, on_gpu=False)
    torch.testing.assert_close(found, due, rtol=0, atol=0.03)
    assert not used_cpu


@pytest.mark.parametrize("fault", [lambda images: [255 - own for own in images], lambda _: 1 / 0])
def test_a_decoder_that_differs_or_fails_gives_way_to_pillow(fault, batches_of, monkeypatch):
    data, real = photographs(), jpeg._decoder
    monkeypatch.setattr(jpeg, "_decoder", lambda device: lambda files: fault(real(device)(files)))
    (found, used_cpu), (due, _) = batches_of(data), batches_of(data, on_gpu=False)
    torch.testing.assert_close(found, due)
    assert used_cpu


def test_a_damaged_photograph_is_named(batches_of, monkeypatch):
    data, path, suits = photographs(), Path("photos/0/08.jpg").absolute(), jpeg.JpegDecoder.suits

    def then_damaged(decoder):
        found = suits(decoder)
        path.write_bytes(path.read_bytes()[:-200])
        return found

    monkeypatch.setattr(jpeg.JpegDecoder, "suits", then_damaged)
    with pytest.raises(FedspanError, match=r"cannot read the image .*08\.jpg"):
        batches_of(data)


@pytest.mark.parametrize(
    ("cores", "workers", "batches", "due"),
    [(16, "", 500, 15), (16, "4", 500, 3), (128, "", 500, 16), (16, "", 10, 5), (1, "", 500, 2)],
)
def test_loaders_follow_the_workers_cores(cores, workers, batches, due, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setenv("PARSL_WORKER_COUNT", workers)
    assert loaders._default_loaders(torch.device("lazy"), batches) == due


def test_no_draw_depends_on_the_number_of_loaders(batches_of):
    np.savez("small.npz", x=np.random.randint(256, size=(20, 6, 8), dtype=np.uint8), y=[0, 1] * 10)
    data = Data("small.npz", holdout=0, transform=v2.RandomCrop((6, 8), padding=2))
    torch.testing.assert_close(*(batches_of(data, loader_workers=n)[0] for n in (1, 3)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_device_makes_the_same_noise_of_the_ciphers_words(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(randomness, "urandom", bytes)
    here, there = torch.zeros(200_001), torch.zeros(200_001, device=device)
    randomness.SecretRandom().add_noise(here, 2.0)
    act_as_a_gpu(monkeypatch)
    randomness.SecretRandom().add_noise(there, 2.0)
    # Blocks of other sizes put the same values in other places. A few round to the next cell.
    found, due = there.cpu().sort().values, here.sort().values
    torch.testing.assert_close(found, due, rtol=0, atol=2 / randomness.CELLS)
    assert (found != due).float().mean() < 0.01 and abs(found.std() - 2) < 0.02
