"""Our Hopper kernels: their build on any machine, and their results on such a card."""

import pytest
import torch

from kinoray.accel import hopper, int8, sparse
from tests.accel.test_sparse import dense
from tests.support.memory import error


@pytest.mark.parametrize("size", hopper.HEAD_SIZES)
@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("is_dense", [False, True])
def test_it_builds_with_all_in_registers_and_its_products_overlapping(size, eight_bit, is_dense):
    from kinoray.accel.hopper.launch import Variant, build

    variant = Variant(size, eight_bit, is_dense)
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
        pytest.skip("needs a Hopper card")
    return lambda *counts: [drawn(count) for count in counts]


def worst(given, truth=None, kept=None, eight_bit=False):
    from kinoray.accel.hopper.attention import attend

    mixed = attend(*given, kept, eight_bit).float()
    items = zip(mixed, *(truth or given), [None] * 2 if kept is None else kept, strict=True)
    return max(error(own, dense(*rest)) for own, *rest in items)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (128, 128), (129, 130), (700, 1345), (2049, 256), (64, 5000)]
)
def test_it_is_dense_attention_at_any_length(draw, queries, keys):
    given = draw(queries, keys, keys)
    assert worst(given) < 0.005
    assert worst(given, eight_bit=True) < 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("first", [-3000, -300, -30, 300])
def test_scores_may_rise_or_fall_past_the_range_of_a_float(draw, first):
    query, key, value = draw(300, 2000, 2000)
    query[..., 0] = query.shape[3] ** 0.5
    key[..., 0] = torch.linspace(first, -first, 2000, device="cuda")[:, None]
    assert worst((query, key, value)) < 0.005
    rounded = *int8.rounded(query.float(), key.float(), sparse.BLOCK), value
    assert worst((query, key, value), rounded, eight_bit=True) < 0.02


@pytest.mark.cuda
def test_8_bits_round_as_on_a_cpu_and_ignore_what_all_keys_share(draw):
    query, key, value = draw(700, 1345, 1345)
    query, key = 3 * query, key + 20
    rounded = *int8.rounded(query.float(), key.float(), sparse.BLOCK), value
    assert worst((query, key, value), rounded, eight_bit=True) < 0.005
    assert 0.01 < worst((query, key, value), eight_bit=True) < 0.05


@pytest.mark.cuda
@pytest.mark.parametrize("text", [0, 5, 300])
def test_it_keeps_to_the_chosen_blocks(draw, text):
    query, key, _ = given = draw(1300, 1300 + text, 1300 + text)
    kept = torch.stack([sparse.choose_blocks(*pair, 0.3) for pair in zip(query, key, strict=True)])
    assert worst(given, kept=kept) < 0.005
    assert worst(given, kept=kept, eight_bit=True) < 0.02
    key[:, -1] *= 100  # The last block, which is short, makes the references rise.
    assert worst(given, kept=kept) < 0.005


@pytest.mark.cuda
def test_blocks_are_weighed_as_on_a_cpu(draw):
    samples, key = (each[0] for each in draw(100, 1280))
    expected = sparse._weights(samples.float().cpu(), key.float().cpu())
    assert error(sparse._weights(samples, key).cpu(), expected) < 0.001
