"""Patch files: their sizes, and what a reader refuses."""

import json
import struct

import pytest
import safetensors.torch
import torch
import zstandard

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.patch import read_patch, write_patch
from endpoint_functions.wire.tensors import Spec, TensorFile, layout_of, write_tensors
from tests.memory import TRIES, traced


def model(seed, size=300):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.randn(size, generator=generator), "steps": torch.tensor(seed)}


def written(path, compression=None):
    write_patch(path, model(1), model(0), codecs_for(compression)[1])
    return path.read_bytes()


def read(path, layout=None):
    return list(read_patch(path, model(0), layout or layout_of(model(0))))


def with_stream(path, *pieces, window_log=17):
    """Give a patch other contents, under a header that fits them."""
    parameters = zstandard.ZstdCompressionParameters(window_log=window_log)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    body = b"".join(map(packer.compress, pieces)) + packer.flush()
    original = written(path)
    header = json.loads(original[8:176])
    del header["__metadata__"]["crc32"]  # as before there was one
    header["zstd"].update(shape=[len(body)], data_offsets=[0, len(body)])
    path.write_bytes(original[:8] + json.dumps(header).encode().ljust(168) + body)


def test_a_patch_is_a_safetensors_file_and_reads_against_one(tmp_path):
    write_tensors(tmp_path / "old", model(0, 300_001))
    write_tensors(tmp_path / "new", model(1, 300_001))
    old, new = TensorFile(tmp_path / "old"), TensorFile(tmp_path / "new")
    write_patch(tmp_path / "patch", new, old, codecs_for(None)[0])
    assert list(safetensors.torch.load_file(tmp_path / "patch")) == ["zstd"]
    arrived = read_patch(tmp_path / "patch", old, new.layout)
    assert all(torch.equal(a, b) for a, b in zip(arrived, new.values(), strict=True))


@pytest.mark.parametrize("compression", [None, "int8"])
def test_what_did_not_change_costs_almost_nothing(tmp_path, compression):
    weights = model(0, 1_000_000)
    write_patch(tmp_path / "patch", weights, weights, codecs_for(compression)[0])
    assert (tmp_path / "patch").stat().st_size < 1000


def test_a_float32_mean_is_coded_against_a_bfloat16_model(tmp_path):
    old, new = {"w": model(0)["w"].bfloat16()}, {"w": model(0)["w"]}
    write_patch(tmp_path / "patch", new, old, codecs_for(None)[1])
    assert torch.equal(next(read_patch(tmp_path / "patch", old, layout_of(new))), new["w"])


@pytest.mark.slow
def test_the_worst_int4_patch_of_resnet18_fits_one_request(tmp_path):
    from torchvision.models import resnet18

    with torch.device("meta"):
        net = resnet18()
    torch.manual_seed(0)
    # Evenly spread changes leave the entropy coder nothing to gain.
    change = {name: torch.rand(t.shape) * 2 - 1 for name, t in net.state_dict().items()}
    exact = dict(net.named_buffers())
    write_patch(tmp_path / "patch", change, {}, codecs_for("int4")[1], exact=exact)
    assert (tmp_path / "patch").stat().st_size < 6_000_000


@pytest.mark.parametrize(
    "layout",
    [
        {"v": Spec((300,), torch.float32), "steps": Spec((), torch.int64)},
        {"w": Spec((30, 10), torch.float32), "steps": Spec((), torch.int64)},
        {"w": Spec((300,), torch.int32), "steps": Spec((), torch.int64)},
        {"w": Spec((300,), torch.float32)},
    ],
)
def test_another_models_patch_is_refused(tmp_path, layout):
    written(tmp_path / "patch")
    with pytest.raises(BadReplyError, match="names, shapes or dtypes"):
        read(tmp_path / "patch", layout)


@pytest.mark.parametrize("compression", [None, "fp16", "int4", "topk:0.1"])
def test_damage_anywhere_is_refused_or_changes_nothing(tmp_path, compression):
    path = tmp_path / "patch"
    whole = written(path, compression)
    expected = read(path)
    refused = 0
    places = range(0, len(whole), 3)
    for place in places:
        path.write_bytes(whole[:place])
        with pytest.raises(BadReplyError):
            read(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            arrived = read(path)
        except BadReplyError:
            refused += 1
        else:
            assert all(map(torch.equal, arrived, expected))
    assert refused > 0.95 * len(places)


def test_a_decompression_bomb_is_refused_unexpanded(tmp_path):
    start = b"xor     " + bytes(1200) + b"xor     "
    with_stream(tmp_path / "patch", start, *[bytes(1 << 20)] * 200)

    def peak():
        with traced() as memory, pytest.raises(BadReplyError, match="more than its tensors"):
            read(tmp_path / "patch")
        return memory.peak

    assert any(peak() < 2 << 20 for _ in TRIES)
    with_stream(tmp_path / "patch", start, bytes(8), window_log=27)
    with pytest.raises(BadReplyError, match="too much memory"):
        read(tmp_path / "patch")


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (b"pickle  ", "unknown codec"),
        (b"xor     " + bytes(1199), "ends early"),
        (b"topk    " + struct.pack("<Q", 2**60), "are kept of 300"),
        (b"topk    " + struct.pack("<QHfb", 1, 300, 1.0, 1), "outside its tensor"),
        (b"xor     " + bytes(1200) + b"int8    " + bytes(5), "cannot code torch.int64"),
    ],
    ids=range(5),
)
def test_impossible_contents_are_refused(tmp_path, stream, cause):
    with_stream(tmp_path / "patch", stream)
    with pytest.raises(BadReplyError, match=cause):
        read(tmp_path / "patch")
