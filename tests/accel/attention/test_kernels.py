"""The choice of attention kernels, their check at start-up, and the portable Triton kernel."""

import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kinoray.accel import lossy
from kinoray.accel.attention import check, hopper, int8, kernels, sparse
from kinoray.accel.attention.dense import attend, by_torch
from kinoray.accel.attention.kernels import Kernels
from kinoray.errors import LoadError
from kinoray.models.speed import Speed
from tests.accel.attention.test_hopper import chosen
from tests.accel.attention.test_sparse import dense
from tests.support.graph import ROOT
from tests.support.interpreter import interpret
from tests.support.memory import error
from tests.support.twins import Model

CPU = torch.device("cpu")
EIGHT_BITS = {"int8_attention_after": 0}


def choose(size=64, **speed):
    return check.choose(Speed(**speed), size, CPU, torch.float32)


@pytest.fixture
def install(monkeypatch):
    """Stand-ins with the packages' own signatures, on a CPU that passes for a GPU."""
    monkeypatch.setattr(check, "is_modern", lambda _: True)
    calls = []

    def add(package, spoil=lambda mixed: mixed):
        def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
            calls.append(package)
            return spoil(by_torch(q, k, v))

        def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
            assert tensor_layout == "NHD"
            return flash_attn_func(q, k, v)

        module = SimpleNamespace(flash_attn_func=flash_attn_func, sageattn=sageattn)
        module.__spec__ = ModuleSpec(package, None)
        monkeypatch.setitem(sys.modules, package, module)
        return calls

    return add


def test_installed_packages_are_used_and_sage_only_where_8_bits_are_wanted(install, monkeypatch):
    install("flash_attn")
    calls = install("sageattention")
    assert choose() == Kernels("flash", None, None, 64)
    assert choose(attention="torch", **EIGHT_BITS) == Kernels(None, None, None, 64)
    assert choose(attention="sage", **EIGHT_BITS) == Kernels(None, "sage", None, 64)
    chosen, given = choose(**EIGHT_BITS), torch.randn(3, 1, 2048, 1, 64)
    monkeypatch.setattr(hopper, "FEWEST_TOKENS", 2048)
    calls.clear()
    with kernels.using(chosen):
        for index in 0, 1:
            with lossy.Approximations(Speed(**EIGHT_BITS)).step(index, 2, None):
                lossy.attend_video(*given, None)
        attend(*given[..., :32])  # It was not checked at this size.
    assert calls == ["flash_attn", "sageattention"]


@pytest.mark.parametrize("attention", ["auto", "flash"])
@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_kernel_that_differs_is_refused(install, attention, factor):
    install("flash_attn", lambda mixed: mixed * factor)
    with pytest.raises(LoadError, match=r"`flash` is (2\.0|nan)% from plain.*attention: torch"):
        choose(attention=attention)


def test_a_kernel_that_cannot_run_is_passed_over_only_if_nobody_asked_for_it(install, caplog):
    install("flash_attn", lambda _: 1 / 0)
    assert choose().dense is None and "`flash` is left out: ZeroDivision" in caplog.text
    with pytest.raises(LoadError, match="flash` cannot run: ZeroDivision"):
        choose(attention="flash")


@pytest.mark.parametrize(
    ("speed", "reason"),
    [
        ({"attention": "hopper"}, "needs a Hopper GPU"),
        ({"attention": "flash3"}, "needs the package `flash_attn_interface`"),
        ({"attention": "sage"}, "only the approximations"),
        ({"attention": "triton", "preset": "fast"}, "compute capability 8.0"),
        ({"attention": "triton", "preset": "fast", "size": 16}, "heads of size 64 or 128, not 16"),
    ],
)
def test_a_choice_that_cannot_work_says_why(speed, reason):
    with pytest.raises(LoadError, match=reason):
        choose(**speed)


def test_a_model_runs_on_its_kernel_and_does_not_load_with_a_wrong_one(install, monkeypatch):
    monkeypatch.setattr(hopper, "FEWEST_TOKENS", 100)
    fields, calls = {"num_frames": 5, "num_inference_steps": 1}, install("flash_attn")
    without = Model("demo", speed={"attention": "torch"}).latents(**fields)
    assert not calls
    assert error(Model("demo").latents(**fields), without) < 1e-5 and len(calls) == 1 + 6
    install("flash_attn", torch.zeros_like)
    with pytest.raises(LoadError, match=r"cannot load its denoiser.*100\.0% from plain"):
        Model("demo").latents(**fields)


def check_the_portable_kernel(device, dtype, rounding):
    def draw(size, *counts):
        wide = (torch.randn(2, count + 3, 3, size).to(device, dtype) for count in counts)
        return [each[:, :-3, 1:] for each in wide]

    def worst(mixed, *given):
        return max(
            error(own.float(), dense(*rest)) for own, *rest in zip(mixed, *given, strict=True)
        )

    torch.manual_seed(0)
    for size, queries, keys in (64, 1, 1), (64, 129, 200), (128, 70, 130):
        query, key, value = draw(size, queries, keys, keys)
        assert (
            worst(kernels.attend("triton", query, key, value, False), query, key, value) < rounding
        )
        query, key = 3 * query, key + 20
        mixed = kernels.attend("triton", query, key, value, True)
        rounded = int8.rounded(query.float(), key.float(), sparse.BLOCK)
        assert worst(mixed, *rounded, value) < 0.005 and worst(mixed, query, key, value) < 0.05

    video, given = sparse.Video((3, 10, 20), 30), draw(64, 630, 630, 630)
    expected, tiling = torch.empty(given[0].shape), sparse.tiling_of(video, 630, given[0].device)
    kept = chosen(*given[:2], tiling, eight_bit=True).long().cpu()  # Rounding can settle a tie.
    choices = {False: sparse.choose_blocks, True: list(kept)}
    for eight_bit, allowed in (False, rounding), (True, 0.02):
        with patch.object(sparse, "choose_blocks", side_effect=choices[eight_bit]):
            sparse.attend_sparsely(*(each.float().cpu() for each in given), video, 0.3, expected)
        assert worst(expected.to(device), *given) > 0.3
        out = given[0].new_full(given[0].shape, torch.nan)
        kernels.attend_sparsely("triton", given, tiling, 2, out, eight_bit)
        assert error(out[:, tiling.video].float().cpu(), expected[:, tiling.video.cpu()]) < allowed


def check_the_start_up_check():
    """It passes the real kernels, and fails when they keep the wrong blocks."""
    from kinoray.accel.attention.hopper import choice

    check.is_modern = lambda _: True
    assert choose(preset="fast") == Kernels(None, "triton", "triton", 64)
    right = choice.choose_blocks
    choice.choose_blocks = lambda *given: right(*given).flip(2)
    with pytest.raises(LoadError, match="from plain attention"):
        choose(preset="fast", int8_attention_after=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["check_the_portable_kernel('cpu', torch.float32, 1e-5)", "check_the_start_up_check()"]
)
def test_in_tritons_interpreter(call):
    interpret(__name__, call)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "eight_bit"), [(80, True), (89, False), (120, True)])
def test_the_portable_kernel_builds_for_other_gpus_and_fits_them(capability, eight_bit):
    import triton
    from triton.backends.compiler import GPUTarget

    from kinoray.accel.attention import portable

    fixed = {"SCALE": 0.1, "SIZE": 128, "BLOCK": sparse.BLOCK, "KEYS": portable.KEYS}
    fixed |= {} if eight_bit else {"scales": None}
    names = portable._attend.arg_names
    kinds = "*bf16", "*i8" if eight_bit else "*bf16", "*bf16", "*bf16", "*fp32", "*i32", "*i64"
    signature = dict.fromkeys(names, "i32") | dict(zip(names, kinds, strict=False))
    signature |= dict.fromkeys(fixed, "constexpr")
    # As in a real call, all but the four counts are multiples of 16, which lets loads be staged.
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, name in enumerate(names)
        if name not in (*fixed, "tokens", "count", "length", "steps")
    }
    source = triton.compiler.ASTSource(portable._attend, signature, fixed, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), portable.options(128))
    assert built.metadata.shared <= 99 * 1024
    assert "mma.sync" in built.asm["ptx"] and (".s32.s8.s8" in built.asm["ptx"]) == eight_bit


def test_the_hopper_kernel_is_built_once_for_all_processes(monkeypatch, tmp_path):
    from kinoray.accel.attention.hopper import launch

    built = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(
        launch, "build", lambda each: (built.append(each) or repr(each).encode(), "")
    )
    variants = [launch.Variant(size, False, True) for size in (64, 128)]
    assert list(map(launch.machine_code, variants * 2)) == [repr(v).encode() for v in variants * 2]
    assert built == variants


@pytest.mark.cuda
def test_our_order_of_torchs_kernels_leaves_that_of_other_callers_as_it_would_be():
    def order_after(first):
        code = (
            f"from {__name__} import *; x = torch.ones(3, 1, 8, 1, 64).cuda().bfloat16(); "
            f"{first}; torch.nn.functional.scaled_dot_product_attention(*x); "
            "print(torch._C._get_sdp_priority_order()[:4])"
        )
        return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)

    assert order_after("by_torch(*x)") == order_after("pass")


@pytest.mark.cuda
@pytest.mark.parametrize(("queries", "size"), [(60, 128), (3000, 128), (60, 20), (60, 512)])
def test_each_of_torchs_kernels_is_dense_attention(queries, size):
    query, key, value = (torch.randn(2, n, 3, size).cuda().bfloat16() for n in (queries, 999, 999))
    for mixed, *given in zip(by_torch(query, key, value), query, key, value, strict=True):
        assert error(mixed.float(), dense(*given)) < 0.005


@pytest.mark.cuda
def test_the_portable_kernel_on_a_gpu():
    check_the_portable_kernel("cuda", torch.bfloat16, 0.005)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("attention", "preset"), [("hopper", "exact"), ("hopper", "fast"), ("triton", "fast")]
)
def test_a_whole_model_on_our_kernel_matches_the_same_without_it(attention, preset, monkeypatch):
    from kinoray.evaluation.drift import Drift

    if lacking := check.obstacle(attention, torch.empty(0, 64, device="cuda").bfloat16()):
        pytest.skip(f"needs {lacking}")
    monkeypatch.setattr(hopper, "FEWEST_TOKENS", 2048)  # The longest clip has 2,176.
    fields = {"prompt": "a yellow square falling on purple", "width": 512, "num_frames": 65}
    speeds = {"attention": attention, "preset": preset}, {"attention": "torch"}
    clips = [(Model("demo", speed=s).ours(**fields).frames * 255).round() for s in speeds]
    psnr = Drift.mean(map(Drift.between, *(clip.astype("uint8") for clip in clips))).psnr
    assert psnr is not None, "equal frames mean that the kernel did not run"
    assert psnr >= 30
