"""Each codec's error, against bounds worked out from its definition."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.patch import read_patch, write_patch
from endpoint_functions.wire.tensors import layout_of, raw_bytes

LOSSY = ["fp16", "bf16", "int16", "int8", "int4", "topk:0.1"]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
OTHERS = [
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32,
    torch.uint64, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2,
]  # fmt: skip
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("codecs") / "patch"


def same_bits(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(raw_bytes(a), raw_bytes(b))


def send(path, compression, new, old=None, residual=None, **options):
    """What arrives of one tensor, and its residual. Also checks that no input was altered."""
    inputs = [{} if t is None else {"w": t} for t in (new, old, residual)]
    before = [{name: t.clone() for name, t in group.items()} for group in inputs]
    codec = codecs_for(compression)[1]
    left, decoded = {}, {}
    options |= {"put_residual": left.__setitem__, "put_decoded": decoded.__setitem__}
    write_patch(path, inputs[0], inputs[1], codec, residual=inputs[2], **options)
    (arrived,) = read_patch(path, inputs[1], layout_of(inputs[0]))
    assert same_bits(decoded["w"], arrived)
    for group, kept in zip(inputs, before, strict=True):
        assert all(same_bits(group[name], kept[name]) for name in group)
    assert (arrived.shape, arrived.dtype) == (new.shape, new.dtype)
    return arrived, left.get("w")


def allowed_error(compression, change):
    size = change.abs()
    peak = size.max()
    if compression.startswith("topk"):
        kept = math.ceil(0.1 * size.numel())
        dropped = size.flatten().sort(descending=True).values[kept:]
        return max([peak / 254, *dropped[:1]])
    return {
        "fp16": size * 2.0**-11 + peak * 2.0**-39,
        "bf16": size * 2.0**-8,
        "int16": (change / peak).norm() * peak / 65534 if peak else 0,
        "int8": peak / 254,
        "int4": peak / 14,
    }[compression]


def assert_bounded(compression, arrived, new, old):
    change = new.double() - old.double()
    kind = torch.finfo(new.dtype)
    rounding = kind.eps * (arrived.double().abs() + kind.tiny) + 2.0**-22 * change.abs().max()
    assert arrived.isfinite().all()
    error = (arrived.double() - new.double()).abs()
    assert (error <= allowed_error(compression, change) + rounding).all()


def random_bits(dtype, shape, generator):
    count = math.prod(shape) * dtype.itemsize
    bits = torch.randint(256, (count + 16,), dtype=torch.uint8, generator=generator)
    return bits.view(dtype)[: math.prod(shape)].reshape(shape)


shapes = st.lists(st.integers(1, 12), max_size=3).map(tuple)
seeds = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("compression", LOSSY)
@seeded
@given(shapes, st.sampled_from(FLOATS), st.floats(0, 1), st.integers(0, 5), seeds)
def test_error_is_bounded_at_every_scale(path, compression, shape, dtype, where, less, generator):
    kind = torch.finfo(dtype)
    low, high = math.log(kind.tiny * kind.eps), math.log(kind.max / 64)
    scale = math.exp(low + where * (high - low))
    noise = torch.randn((2, *shape), dtype=torch.float64, generator=generator) * scale
    old, new = noise[0].to(dtype), (noise[0] + noise[1] / 10**less).to(dtype)
    assert_bounded(compression, send(path, compression, new, old)[0], new, old)


@pytest.mark.parametrize("compression", LOSSY)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_awkward_tensors_survive(path, compression, dtype):
    kind = torch.finfo(dtype)
    zeros = torch.zeros(33, dtype=dtype)
    assert same_bits(send(path, compression, zeros)[0], zeros)
    assert same_bits(send(path, compression, -zeros, zeros)[0], -zeros)
    for shape in [(0,), (3, 0, 2)]:
        send(path, compression, zeros[:0].reshape(shape), zeros[:0].reshape(shape))
    for value in [1.0, -3.0, kind.max, -kind.max, kind.tiny, kind.tiny * kind.eps]:
        one_hot = zeros.clone()
        one_hot[7] = value
        arrived, _ = send(path, compression, one_hot)
        assert arrived.nonzero().tolist() == [[7]]
        assert arrived[7].item() == pytest.approx(value, rel=2**-8, abs=0)
    huge = torch.full((33,), kind.max, dtype=dtype)
    for old in [-huge, huge * torch.linspace(0, 1, 33, dtype=dtype)]:
        arrived, residual = send(path, compression, huge, old)
        assert arrived.isfinite().all()
        assert residual is None or residual.isfinite().all()


@pytest.mark.parametrize("compression", LOSSY)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_arrives_as_it_is_and_spares_the_residual(path, compression, value):
    new, owed = torch.tensor([0.1, value, 0.3]), torch.tensor([0.5, 0.25, 0.0])
    for old in [torch.ones(3), new]:
        arrived, residual = send(path, compression, new, old, owed)
        assert same_bits(arrived, new)
        assert torch.equal(residual, owed)


@seeded
@given(shapes, st.sampled_from(FLOATS + OTHERS), seeds)
def test_lossless_keeps_any_bit_pattern(path, shape, dtype, generator):
    new, old = (random_bits(dtype, shape, generator) for _ in range(2))
    arrived, residual = send(path, None, new, old)
    assert same_bits(arrived, new)
    assert residual is None


@pytest.mark.parametrize("compression", [None, *LOSSY])
def test_other_dtypes_and_named_tensors_stay_exact(path, compression):
    generator = torch.Generator().manual_seed(0)
    for dtype in OTHERS:
        new, old = (random_bits(dtype, (5, 3), generator) for _ in range(2))
        assert same_bits(send(path, compression, new.T, old.T)[0], new.T)
    variance = torch.rand(50, generator=generator)
    assert same_bits(send(path, compression, variance > 0.5, variance > 0.2)[0], variance > 0.5)
    arrived, residual = send(path, compression, variance, variance * 2, exact={"w"})
    assert same_bits(arrived, variance)
    assert residual is None


@pytest.mark.parametrize("compression", LOSSY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_error_feedback_loses_nothing_over_many_patches(path, compression, dtype):
    generator = torch.Generator().manual_seed(1)
    held, residual = torch.zeros(200, dtype=dtype), None
    wanted = torch.zeros(200, dtype=torch.float64)
    for _ in range(40):
        new = held + (torch.randn(200, generator=generator) * 0.01).to(dtype)
        wanted += new.double() - held.double()
        held, residual = send(path, compression, new, held, residual)
    torch.testing.assert_close(held.double() + residual, wanted, atol=1e-6, rtol=0)


def test_a_steady_change_too_small_for_one_patch_arrives_in_the_end(path):
    change = torch.tensor([1.0, 0.01])
    held, residual = torch.zeros(2), None
    assert send(path, "int4", change)[0][1] == 0
    for _ in range(100):
        held, residual = send(path, "int4", held + change, held, residual)
    assert held[1].item() == pytest.approx(1.0, abs=1 / 14)


def test_levels_by_hand(path):
    change = torch.tensor([7.0, -2.4, 0.6, -7.0, 0.4])
    assert send(path, "int4", change)[0].tolist() == [7, -2, 1, -7, 0]
    assert send(path, "int8", torch.tensor([127.0, -2.4, 0.6]))[0].tolist() == [127, -2, 1]
    by_norm = [round(0.6 * 32767) * 5 / 32767, round(-0.8 * 32767) * 5 / 32767]
    assert send(path, "int16", torch.tensor([3.0, -4.0]))[0].tolist() == pytest.approx(by_norm)
    ties = torch.tensor([1.0, 50.4, -127.0, 50.4, 50.4, 3.0])
    assert send(path, "topk:0.5", ties)[0].tolist() == [0, 50, -127, 50, 0, 0]


def test_topk_is_dense_toward_the_sites():
    assert [codec.name for codec in codecs_for("topk:0.01")] == ["int8", "topk"]


@pytest.mark.parametrize(
    ("compression", "advice"),
    [
        ("int-8", "Did you mean 'int8'"),
        ("FP16", "Did you mean 'fp16'"),
        ("int8:3", "Did you mean 'int8'"),
        ("gzip", "Choose fp16"),
        (8, "Choose fp16"),
        (["int8"], "Choose fp16"),
        *[(f"topk{end}", "fraction") for end in ["", ":0", ":1.5", ":nan", ":-1", ":1%"]],
    ],
)
def test_a_bad_name_gets_advice(compression, advice):
    with pytest.raises(FedspanError, match=advice):
        codecs_for(compression)


@pytest.mark.parametrize("fraction", [0.001, 0.04, 1])
def test_ternary_sends_the_signs_of_the_largest_and_their_mean_size(fraction, path):
    change = torch.randn(30_000, generator=torch.Generator().manual_seed(0))
    sizes, places = change.abs().topk(math.ceil(fraction * len(change)))
    expected = torch.zeros_like(change).index_put((places,), change[places].sign() * sizes.mean())
    arrived, left = send(path, f"ternary:{fraction}", change)
    torch.testing.assert_close(arrived, expected)
    torch.testing.assert_close(arrived + left, change)
    assert [codec.name for codec in codecs_for(f"ternary:{fraction}")] == ["ternary"] * 2


def test_ternary_comes_near_the_entropy_of_its_places_and_signs(path):
    change = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    send(path, "ternary:0.04", change)
    bits = 0.04 - 0.04 * math.log2(0.04) - 0.96 * math.log2(0.96)
    assert path.stat().st_size < 1.02 * bits * len(change) / 8
