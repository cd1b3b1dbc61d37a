"""What an onlooker sees of the masks, from the record of all traffic."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import nn

from endpoint_functions.common.keys import KeyPair
from endpoint_functions.secure.fixed_point import from_wide, to_wide
from endpoint_functions.secure.masks import Masks, Unmasked
from endpoint_functions.secure.record import MaskRecord
from orchestrator import Federation, FedspanError, Run, Training
from orchestrator.algorithms import LOSP
from tests.faults import is_training, once
from tests.helpers import blobs, small_net, train
from tests.secure.traffic import watched_sites

DATA = [blobs(20, seed) for seed in range(3)]


def test_a_mask_is_the_pairs_stream_of_aes_ctr():
    low, high = sorted((KeyPair.generate() for _ in range(2)), key=lambda key: key.public)
    sites, context, count = [low.public, high.public], bytes(range(32)), 100_000
    cipher = Cipher(
        algorithms.AES(low.agree(high.public, b"secure sum" + context)), modes.CTR(bytes(16))
    )
    stream = np.frombuffer(cipher.encryptor().update(bytes(4 * count)), "<i4")
    for key, expected in ((low, 7 + stream), (high, 7 - stream)):
        (masked,) = Masks(key, sites, context).cover([torch.full((count,), 7, dtype=torch.int32)])
        assert np.array_equal(masked.numpy(), expected)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_totals_are_exact_in_any_order(count):
    draw, keys = random.Random(count), [KeyPair.generate() for _ in range(count)]
    numbers = [[draw.randint(-(2**27), 2**27) for _ in range(5)] for _ in keys]
    parts = []
    for key, own in zip(keys, numbers, strict=True):
        masks = Masks(key, [key.public for key in keys], bytes(32))
        entries = {
            "short": torch.tensor(own, dtype=torch.int32),
            "second": torch.tensor([own], dtype=torch.int32),
            "long": torch.tensor(own) << 32,
            "wide": to_wide([number * 2.0**-200 for number in own], "it"),
        }
        parts.append(dict(zip(entries, masks.cover(list(entries.values())), strict=True)))
    draw.shuffle(parts)
    totals, expected = Unmasked(parts), list(map(sum, zip(*numbers, strict=True)))
    assert totals["short"].tolist() == (totals["long"] >> 32).tolist() == expected
    assert totals["second"].tolist() == [expected]
    assert [total * 2**200 for total in from_wide(totals["wide"])] == expected


def test_a_record_lets_a_mask_cover_one_value_also_after_a_torn_line():
    path = Path("masks")
    record = MaskRecord.with_key(path, may_begin=True)
    assert path.stat().st_mode & 0o777 == 0o600
    assert record.claim("a" * 64, "1" * 64)
    with path.open("a") as file:
        file.write(f"\n{'b' * 64} 22")
    again = MaskRecord.with_key(path, may_begin=False)
    claims = [("a", "1"), ("a", "2"), ("b", "2"), ("c", "2"), ("c", "1"), ("c", "2")]
    found = [again.claim(context * 64, numbers * 64) for context, numbers in claims]
    assert found == [True, False, False, True, False, True]
    path.unlink()
    assert MaskRecord.with_key(path, may_begin=True).key != record.key
    with pytest.raises(FedspanError, match="key for this run's secure sum is gone"):
        record.claim("a" * 64, "2" * 64)


def stand_still(model, batches, optimizer):
    return 0.25


def test_one_reply_looks_like_random_bytes():
    """Nothing changes, so without masks it would be nearly all zeros."""
    members, executors = watched_sites(DATA)
    model = nn.Sequential(nn.Linear(4, 8000), nn.BatchNorm1d(8000), nn.Linear(8000, 3))
    train(members, model, training=Training(loop=stand_still), secure_sum=True)
    (entries,) = [file for file in executors[0].files() if "mean/loss" in file]
    content = np.frombuffer(b"".join(entry.tobytes() for entry in entries.values()), np.uint8)
    # Each bound is seven deviations wide, so chance passes it less than once in 10**9 runs.
    for place in range(8):  # a weak mask would show in the words' highest bytes
        found = np.bincount(content[place::8], minlength=256)
        assert 97 < ((found - found.mean()) ** 2 / found.mean()).sum() < 450
    for lag in (1, 4, 8, 16):
        assert abs(np.corrcoef(content[lag:], content[:-lag])[0, 1]) < 7 / len(content) ** 0.5


def drift(model, batches, optimizer):
    """Work that is done again gives other bits, as on a GPU or with differential privacy."""
    jitter = int.from_bytes(os.urandom(4)) / 2**32
    model[0].bias.data += 0.01 + 1e-5 * jitter


def forget_replies(number):
    for reply in Path(f"w{number}").glob("run-*/tasks/*.reply"):
        reply.unlink()


KILLED = {"error": {"type": "Killed", "message": "the worker died", "ours": True}}


class Killer:
    """In each launch it ends one site's first or second round, in one of several ways."""

    def __init__(self, seed):
        self._draw, self.kills, self._victim = random.Random(seed), 0, None

    def plan(self):
        self._victim, self._calls = self._draw.randrange(3), self._draw.choice([1, 1, 2])
        self._way = self._draw.choice(["before", "after", "forgets", "forgets", "twice", "purged"])

    def stop(self):
        self._victim = None

    def at(self, number):
        def script(request, run):
            if number != self._victim or not is_training(request):
                return run(request)
            self._calls -= 1
            if self._calls:
                return run(request)
            self.kills += 1
            if self._way != "before":
                run(request)
            if self._way in ("forgets", "twice"):
                forget_replies(number)
            if self._way == "twice":
                run(request)
            if self._way == "purged":
                shutil.rmtree(f"w{number}")
            return KILLED

        return script


def run_with_kills(count):
    killer, model = Killer(seed=19), small_net()
    members, executors = watched_sites(DATA, [killer.at(number) for number in range(3)])
    options = {"training": Training(loop=drift), "secure_sum": True, "out": "run", "resume": True}
    with Federation(members) as federation:
        for _ in range(count):
            killer.plan()
            with pytest.raises(FedspanError, match="the worker died"):
                federation.train(model, rounds=1000, **options)
        killer.stop()
        run = federation.train(model, rounds=1000, on_round=lambda record: True, **options)
    assert killer.kills == count
    moved = run.model[0].bias - model[0].bias
    torch.testing.assert_close(moved, torch.full((8,), 0.01 * len(run.history)), rtol=2e-3, atol=0)
    return executors


def reused_masks(executor):
    """Two replies under one mask would differ by little, and by nothing where both hold zeros."""
    updates = {
        file["update/model/0.bias"].tobytes(): file
        for file in executor.files()
        if "update/model/0.bias" in file
    }
    words = np.stack([file["update/model/0.weight"] for file in updates.values()])
    alike = (words[:, None] == words[None]).sum(2) > 2
    return int(alike.sum() - len(words)) // 2


@pytest.mark.slow
def test_no_mask_covers_two_values_over_50_kills():
    executors = run_with_kills(50)
    assert list(map(reused_masks, executors)) == [0, 0, 0]
    replies = [answer.get("reply", {}) for executor in executors for answer in executor.answers]
    assert sum(reply.get("masks_used", False) for reply in replies) >= 5


@pytest.mark.slow
def test_that_record_of_traffic_would_show_a_mask_that_was_used_twice(monkeypatch):
    monkeypatch.setattr(MaskRecord, "claim", lambda *_: True)
    assert sum(map(reused_masks, run_with_kills(6))) > 0


@pytest.mark.slow
def test_a_resumed_run_takes_the_replies_that_the_sites_remember():
    def lose_it(request, run):
        answer = run(request)
        return KILLED if is_training(request) and losing else answer

    members, executors = watched_sites(DATA, [lose_it])
    options = {"training": Training(loop=drift), "secure_sum": True, "out": "run", "resume": True}
    losing = True
    with pytest.raises(FedspanError, match="needs every client of every site"):
        train(members, small_net(), **options)
    losing, earlier = False, Run.load("run").events
    assert train(members, small_net(), **options).events == earlier
    for executor in executors:
        first, second = (file for file in executor.files() if "mean/loss" in file)
        assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_a_key_that_is_purged_stops_the_run_and_a_resume_makes_new_ones():
    def purge(request, run):
        if is_training(request, round=2) and purging:
            for record in Path("w0").glob("run-*/tasks/masks"):
                record.unlink()
        return run(request)

    members, _ = watched_sites(DATA, [purge])
    options = {"secure_sum": True, "rounds": 2, "out": "run", "resume": True}
    purging = True
    with pytest.raises(FedspanError, match=r"site 's0': its key .* is gone.*Resume the run"):
        train(members, small_net(), **options)
    purging = False
    assert len(train(members, small_net(), **options).history) == 2


@pytest.mark.slow
def test_one_new_attempt_is_enough_where_rounds_are_sent_ahead():
    first_time = once(lambda request: is_training(request, round=2))

    def spend_the_masks(request, run):
        answer = run(request)
        if first_time(request):
            answer["reply"] |= {"blobs": [], "masks_used": True}
            answer["outbound"] = {"sizes": {}, "manifests": {}, "pieces": []}
        return answer

    def wobble(model, batches, optimizer):
        for inputs, targets in batches:
            optimizer.zero_grad()
            jitter = 1 + 1e-4 * int.from_bytes(os.urandom(4)) / 2**32
            (jitter * nn.functional.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()

    options = {"algorithm": LOSP(), "rounds": 5, "training": Training(loop=wobble)}
    run = train(watched_sites(DATA, [spend_the_masks])[0], small_net(), secure_sum=True, **options)
    assert [event["round"] for event in run.events if event["kind"] == "retry"] == [2]
    plain = train(watched_sites(DATA)[0], small_net(), **options)
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)
