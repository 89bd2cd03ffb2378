"""Attention to a prompt whose padding is one key many times over."""

from unittest.mock import patch

import pytest
import torch

from kinoray.accel.attention import check, hopper, kernels
from kinoray.accel.attention.kernels import Kernels
from kinoray.accel.attention.padded import LONGEST, attend_padded
from kinoray.errors import LoadError
from kinoray.models.speed import Speed
from tests.accel.attention.test_sparse import dense
from tests.support.interpreter import interpret
from tests.support.memory import error
from tests.support.twins import Model


@pytest.mark.parametrize("batched", [False, True])
def test_wan_says_where_the_padding_of_each_prompt_starts(batched):
    from kinoray.families.wan import transformer

    model = Model("tiny-wan-2.2-t2v-a14b", speed={"batch_guidance": batched})
    with patch.object(transformer, "attend_padded", wraps=attend_padded) as calls:
        model.latents(prompt="a fox", negative_prompt="blurred", num_inference_steps=1)
    seen = set()
    for _, keys, values, lengths in (call.args for call in calls.call_args_list):
        for rows, length in zip(torch.cat([keys, values], 2), lengths.tolist(), strict=True):
            is_padding = (rows - rows[-1]).abs().amax((1, 2)) < 1e-5
            assert is_padding[length:].all() and not is_padding[:length].any()
            seen.add(length)
    assert len(seen) == 2


def check_the_kernel(device, dtype, rounding):
    from kinoray.accel.attention.hopper.few_keys import QUERIES

    torch.manual_seed(0)
    for size, queries, keys, lengths in [
        (128, 1100, 512, [5, 63]),
        (64, QUERIES + 70, 512, [5, 63]),  # A second program takes the last queries.
        (64, 1, 512, [0, 0]),
        (64, 70, 512, [127, 9]),
        (128, 70, 512, [9, 128]),
        (64, 70, 256, [255, 9]),
        (64, 70, 512, [256, 9]),
        (64, 70, 40, [39, 9]),
        (64, 70, 40, [40, 9]),
    ]:
        given = [torch.randn(2, n, 3, size).to(device, dtype) for n in (queries, keys, keys)]
        given[0] *= 3  # So that a few keys outweigh all the padding for some queries.
        for item, length in enumerate(lengths):
            for each in given[1:]:
                each[item, length:] = each[item, -1].clone()
        truth = torch.stack([dense(*each) for each in zip(*given, strict=True)])
        if max(lengths) <= LONGEST:
            given[1][:, max(lengths) + 1 :] = torch.nan  # These must not be read.
        with kernels.using(Kernels(padded="hopper")):
            assert error(attend_padded(*given, torch.tensor(lengths)).float(), truth) < rounding


def check_the_start_up_check(device, dtype):
    from kinoray.accel.attention.hopper import few_keys

    def choose(**speed):
        with patch.dict(check.ABLE, dense=()):
            return check.choose(Speed(**speed), 64, torch.device(device), dtype, pads=True).padded

    assert choose() == "hopper" and choose(attention="torch") is None
    launch = few_keys.launch

    def with_half_the_padding(query, key, value, out, length):
        launch(query, key[:, :300].contiguous(), value[:, :300].contiguous(), out, length)

    with (
        patch.object(few_keys, "launch", with_half_the_padding),
        pytest.raises(LoadError, match="from plain attention"),
    ):
        choose()


def on_a_cpu():
    hopper.takes = check.is_modern = lambda _: True
    check_the_kernel("cpu", torch.float32, 1e-5)
    check_the_start_up_check("cpu", torch.float32)


@pytest.mark.slow
def test_in_tritons_interpreter():
    interpret(__name__, "on_a_cpu()")


@pytest.mark.cuda
def test_on_a_gpu():
    if lacking := check.obstacle("hopper", torch.empty(0, 64, device="cuda").bfloat16()):
        pytest.skip(f"needs {lacking}")
    check_the_kernel("cuda", torch.bfloat16, 0.005)
    check_the_start_up_check("cuda", torch.bfloat16)
