"""Our Hopper kernels: their build on any machine, and their results on such a GPU."""

import math
from itertools import product
from unittest.mock import patch

import pytest
import torch

from kinoray.accel.attention import fp8_mixing, hopper, int8, kernels, sparse
from tests.accel.attention.test_fp8_mixing import beside_a_strong_key
from tests.accel.attention.test_sparse import dense
from tests.support.interpreter import interpret
from tests.support.memory import error


@pytest.mark.parametrize("size", hopper.HEAD_SIZES)
@pytest.mark.parametrize("bits", ["bf16", "int8", "fp8"])
@pytest.mark.parametrize("is_dense", [False, True])
def test_it_builds_with_all_in_registers_and_its_products_overlapping(size, bits, is_dense):
    from kinoray.accel.attention.hopper.launch import Variant, build

    variant = Variant(size, bits != "bf16", is_dense, bits == "fp8")
    code, report = build(variant)
    assert code.startswith(b"\x7fELF") and " 0 bytes spill stores" in report
    assert "serialized" not in report
    # The groups share out exactly these. With fewer, they would wait for registers for ever.
    assert f"Used {168 if variant.groups == 2 else 128} registers" in report


@pytest.fixture(params=hopper.HEAD_SIZES)
def draw(request):
    """Tensors of [batch, tokens, heads, head size], each a slice of a wider one."""
    generator = torch.Generator("cuda").manual_seed(0)

    def drawn(count):
        shape = 2, count + 3, 4, request.param
        wide = torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)
        return wide[:, :count, 1:]

    if not hopper.takes(drawn(1)):
        pytest.skip("needs a Hopper GPU")
    return lambda *counts: [drawn(count) for count in counts]


def worst(given, truth=None, eight_bit=False, fp8=False):
    from kinoray.accel.attention.hopper.attention import attend

    items = zip(attend(*given, eight_bit or fp8, fp8=fp8).float(), *(truth or given), strict=True)
    return max(error(own, dense(*rest)) for own, *rest in items)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (128, 128), (129, 130), (700, 1345), (2049, 256), (64, 5000)]
)
def test_it_is_dense_attention_at_any_length(draw, queries, keys):
    given = draw(queries, keys, keys)
    assert worst(given) < 0.005
    assert worst(given, eight_bit=True) < 0.02
    assert worst(given, fp8=True) < 0.05


@pytest.mark.cuda
@pytest.mark.parametrize("first", [-3000, -300, -30, 300])
def test_scores_may_rise_or_fall_past_the_range_of_a_float(draw, first):
    query, key, value = draw(300, 2000, 2000)
    query[..., 0] = query.shape[3] ** 0.5
    key[..., 0] = torch.linspace(first, -first, 2000, device="cuda")[:, None]
    assert worst((query, key, value)) < 0.005
    rounded = *int8.rounded(query.float(), key.float(), sparse.BLOCK), value
    assert worst((query, key, value), rounded, eight_bit=True) < 0.02
    assert worst((query, key, value), rounded, fp8=True) < 0.05


@pytest.mark.cuda
def test_8_bits_round_as_on_a_cpu_and_ignore_what_all_keys_share(draw):
    query, key, value = draw(700, 1345, 1345)
    query, key = 3 * query, key + 20
    rounded = *int8.rounded(query.float(), key.float(), sparse.BLOCK), value
    assert worst((query, key, value), rounded, eight_bit=True) < 0.005
    assert 0.01 < worst((query, key, value), eight_bit=True) < 0.05
    mixed = kernels.attend("hopper", query, key, value, True, True)
    assert error(mixed.float(), fp8_mixing.attend(*rounded)) < 0.01


@pytest.mark.cuda
def test_fp8_keeps_many_faint_keys_beside_a_strong_one(draw):
    given = beside_a_strong_key(*draw(10, 30_000, 30_000))
    assert worst(given, fp8=True) < 0.05


@pytest.mark.cuda
@pytest.mark.parametrize(("start", "text", "padding"), [(0, 0, 0), (0, 5, 20), (300, 300, 0)])
def test_it_keeps_to_the_chosen_blocks_and_puts_each_token_back(draw, start, text, padding):
    video, count = sparse.Video((5, 13, 20), start), 1300 + text
    query, key, value = draw(count + padding, count, count)
    tiling = sparse.tiling_of(video, count + padding, query.device)
    order = tiling.order[:count]

    def furthest(eight_bit, fp8=False):
        out, errors = query.new_full(query.shape, torch.nan), []
        sparse.attend_sparsely(query, key, value, video, 0.3, out, eight_bit, fp8)
        for item, kept in enumerate(chosen(query, key, tiling, eight_bit)):
            truth = dense(query[item], key[item], value[item])
            tiled = query[item, tiling.video], key[item, order], value[item, order]
            truth[tiling.video] = dense(*tiled, kept)
            errors.append(error(out[item], truth))
        return float(torch.tensor(errors).max())

    assert furthest(False) < 0.005 and furthest(True) < 0.02 and furthest(True, True) < 0.05
    key[:, order[-1]] *= 100  # The last block, which is short, makes the references rise.
    assert furthest(False) < 0.005


def chosen(query, key, tiling, eight_bit=False):
    from kinoray.accel.attention.hopper.choice import choose_blocks
    from kinoray.accel.attention.hopper.keys import arrange

    blocks = len(tiling.video) // sparse.BLOCK
    keep = math.ceil(0.3 * blocks)
    order, scales = tiling.order, None
    if eight_bit:
        order, (key, scales) = None, arrange(key, order, eight_bit)
    return choose_blocks(query[:, tiling.samples], key, order, blocks, keep, scales)


def check_the_triton_kernels(device, dtype):
    """They choose, reorder and round as torch's calls do."""
    from kinoray.accel.attention.hopper import values
    from kinoray.accel.attention.hopper.keys import arrange

    wide = torch.randn((2, 2, 1503, 3, 64), generator=torch.Generator().manual_seed(0))
    query, key = wide.to(device, dtype)[:, :, :1500, 1:]
    tiling = sparse.tiling_of(sparse.Video((5, 13, 20), 200), 1500, query.device)
    tiled = query[:, tiling.video].float(), key[:, tiling.order].float()
    expected = [sparse.choose_blocks(*item, 0.3).tolist() for item in zip(*tiled, strict=True)]
    assert chosen(query, key, tiling).tolist() == expected
    centred = (key - int8.centre_of(key))[:, tiling.order]
    with patch.object(int8, "centre_of", return_value=0):
        rounded = zip(*int8.rounded(tiled[0], centred, sparse.BLOCK), strict=True)
    expected = [sparse.choose_blocks(*item, 0.3).tolist() for item in rounded]
    assert chosen(query, key, tiling, eight_bit=True).tolist() == expected
    # However the blocks tie, the kernel must get real ones.
    for alike, eight_bit in product([0, torch.nan], [False, True]):
        kept = chosen(query * alike, key, tiling, eight_bit)
        assert (kept.cpu() == torch.tensor([0, 1, 2, 10, 11])).all()

    assert arrange(key, tiling.order, False)[0].equal(key[:, tiling.order])
    for order in None, tiling.order:
        levels, scales = arrange(key, order, True)
        restored = levels * scales.mT.repeat_interleave(sparse.BLOCK, dim=1)[:, :1500, :, None]
        centred = key - int8.centre_of(key)
        assert error(restored, centred if order is None else centred[:, order]) < 0.012
        filled, _ = arrange(key, order, True, filled=True)
        assert filled[:, :1500].equal(levels) and filled.shape[1] == 1536
        assert (filled[:, 1500:] == levels[:, -1:]).all()

    # In the order in which the threads of a product hold its columns, by NVIDIA's PTX manual.
    held = torch.tensor([0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15])
    tokens = (torch.arange(0, 1536, 16)[:, None] + held).flatten()
    rows, scales = values.arrange(key, tiling.order)
    rows = rows.float().unflatten(1, (12, 72)).permute(0, 1, 4, 3, 2)
    restored = (rows[..., :64] * scales.mT[:, :, None, :, None]).flatten(1, 2)[:, tokens.argsort()]
    # Not the largest error: the interpreter halves what it rounds up to a power of two.
    errors = (restored[:, :1500] / key[:, tiling.order] - 1).abs()
    assert errors.quantile(0.95) <= 1 / 16
    assert not restored[:, 1500:].any()
    assert (rows[..., 64:].flatten(1, 2).cpu() == (tokens < 1500)[:, None, None]).all()


@pytest.mark.slow
def test_the_triton_kernels_in_its_interpreter():
    interpret(__name__, "check_the_triton_kernels('cpu', torch.float32)")


@pytest.mark.cuda
def test_the_triton_kernels_on_a_gpu():
    check_the_triton_kernels("cuda", torch.bfloat16)
