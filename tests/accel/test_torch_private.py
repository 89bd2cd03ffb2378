"""What `kinoray.accel.torch_private` relies on."""

import pytest
import torch
from accelerate import init_empty_weights
from torch import nn
from torch.nn import functional

from kinoray.accel import torch_private as private


def test_the_default_kernel_folder_is_the_one_that_torch_would_use(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "to be put back")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert cache_dir() == private.default_cache_dir()


def test_waking_the_compiler_leaves_its_keys_ready(monkeypatch):
    from torch._inductor import codecache

    private.wake_compiler()
    monkeypatch.setattr(codecache, "build_code_hash", lambda *_: pytest.fail("hashed again"))
    assert codecache.torch_key()


@pytest.mark.slow
@pytest.mark.parametrize("width", [128, 1536, 5120, 16384])
def test_only_a_tokens_channels_are_walked_by_four_warps(width, monkeypatch):
    from torch._inductor.codegen.triton import TritonScheduling

    from kinoray.accel.compile import compiled
    from kinoray.accel.quant.fp8 import quantise

    def stop(self, source, *_):
        raise GeneratorExit(source)

    monkeypatch.setattr(TritonScheduling, "define_kernel", stop)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "no GPU")
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        pytest.raises(GeneratorExit) as source,
    ):
        compiled(quantise)(torch.ones(64, width))
    assert ("'R0_BLOCK': 1024, 'num_warps': 4" in str(source.value)) == (width in (1536, 5120))


def test_a_marked_size_gets_one_graph_for_all_lengths(compiler):
    double = torch.compile(lambda x: 2 * x, fullgraph=True)
    for length in (5, 7):
        private.maybe_mark_dynamic(x := torch.ones(length), 0)
        assert double(x).sum() == 2 * length
    assert len(compiler) == 1


def test_the_8_bit_product_scales_and_is_traced_as_torchs_own_operator(compiler):
    rows, weight = (torch.randn(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    scale, bias = torch.tensor(2.0), torch.randn(16).bfloat16()

    def product(rows, weight):
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        return private.scaled_mm(rows, weight.t(), scale, scale, bias, **options)

    made = torch.compile(product, fullgraph=True)(rows, weight)
    torch.testing.assert_close(made, (4 * rows.float() @ weight.float().t() + bias).bfloat16())
    assert torch._scaled_mm in [node.target for node in compiler[0].graph.nodes]


def test_the_product_with_an_activation_applies_gelu():
    x, weight, bias = torch.randn(3, 8), torch.randn(4, 8), torch.randn(4)
    made = private.addmm_activation(bias, x, weight.t(), use_gelu=True)
    torch.testing.assert_close(made, functional.gelu(functional.linear(x, weight, bias)))


def test_attention_gives_the_log_of_its_weight_second():
    query, key, value = torch.randn(3, 1, 2, 5, 16)
    mixed, weight = private.cpu_attention(query, key, value)
    torch.testing.assert_close(mixed, functional.scaled_dot_product_attention(query, key, value))
    torch.testing.assert_close(weight, (query @ key.mT / 4).logsumexp(-1))


@pytest.mark.parametrize(
    ("kernel", "more"),
    [(private.cudnn_attention, ["attn_bias", "compute_log_sumexp"]), (private.flash_attention, [])],
)
def test_the_gpu_attention_kernels_take_and_give_the_same(kernel, more):
    schema = kernel.default._schema
    required = [each.name for each in schema.arguments if not each.has_default_value()]
    assert required == ["query", "key", "value", *more]
    assert [each.name for each in schema.returns[:2]] == ["output", "logsumexp"]


def test_a_recast_layer_runs_the_new_forward_with_its_weights_and_hooks():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = nn.Linear(2, 2), torch.ones(2)
    before = layer(x)
    layer.register_forward_hook(lambda layer, given, made: made + 1)
    private.recast(Doubled, layer)
    assert layer(x).equal(2 * before + 1)


def test_a_tensor_is_set_even_while_a_skeleton_is_being_built():
    layer, weight, mean = nn.BatchNorm1d(2), torch.randn(2), torch.randn(2)
    with init_empty_weights():
        private.set_tensor(layer, "weight", weight)
        private.set_tensor(layer, "running_mean", mean)
    assert layer.get_parameter("weight").equal(weight)
    assert layer.get_buffer("running_mean").equal(mean)


def test_the_version_counts_changes_in_place_and_not_moves():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor.data = tensor.data.clone()
    assert private.version(tensor) == before
    assert private.version(tensor.add_(1)) > before


def test_a_spread_weight_computes_with_the_data_that_its_local_tensor_is_given():
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        spread = DTensor.from_local(torch.zeros(2), DeviceMesh("cpu", [0]), [Shard(0)])
        weight = nn.Parameter(spread, requires_grad=False)
        private.local(weight).data = torch.ones(2)
        assert weight.to_local().equal(torch.ones(2))
    finally:
        dist.destroy_process_group()
