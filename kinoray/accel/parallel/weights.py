"""Spread the blocks' weights over ranks: cut up for good (`tensor`), or between uses (`shard`).

Either way a weight becomes a DTensor, whose placements tell adapters which part a rank holds.
"""

from functools import partial
from typing import Any

import torch
from diffusers.models.attention import FeedForward
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional

from kinoray.accel.layout import Layout
from kinoray.accel.operators import opaque
from kinoray.accel.parallel.mesh import Mesh, joined
from kinoray.accel.torch_private import recast
from kinoray.models.parallel import require_heads

INTO_HEADS = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "to_gate_logits")
OUT_OF_HEADS = ("to_out.0", "to_add_out")
HEAD_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
"""The layers of an attention module, under the names that all of diffusers gives them."""


def spread(network: nn.Module, layout: Layout, ranks: Mesh) -> None:
    """Blocks move to the device one at a time, so the GPU never holds the whole network."""
    blocks = list(layout.each_block(network))
    for block in blocks:
        attentions: list[Any] = [each for each in block.modules() if hasattr(each, "to_q")]
        for attention in attentions:
            require_heads(ranks.degrees, attention.heads)
        block.to(ranks.device)
        if ranks.tensor:
            for attention in attentions:
                _split_heads(attention, ranks.weights["tensor"])
            for layers in (each.net for each in block.modules() if isinstance(each, FeedForward)):
                _cut(layers[0].proj, _Columns, ranks.weights["tensor"])
                _cut(layers[2], _Rows, ranks.weights["tensor"])
        if ranks.sharded:
            for name, layer in block.named_modules():
                if name in layout.outside_forward and isinstance(layer, nn.Linear):
                    _shard(layer, ranks)
            _shard(block, ranks)
    network.to(ranks.device)
    if ranks.sharded:
        _gather_ahead(blocks, ranks)


def held(parameter: Tensor) -> Tensor:
    """The values of a parameter that are in this process, to be changed in place."""
    values = parameter.data
    return values.to_local() if isinstance(values, DTensor) else values


def own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """Of a tensor with the parameter's full shape, the part that lines up with `held`."""
    if not isinstance(parameter, DTensor):
        return whole
    place = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole, *place, src_data_rank=None).to_local()


@opaque("add_up", lambda part: part.new_empty(part.shape))
def _add_up(part: Tensor) -> Tensor:
    group = joined().tensor
    assert group is not None
    return group.add(part)


# These compute on plain tensors. DTensor's own dispatch would cost time in each call, and would
# bring the activations, whose sizes vary, into its sharding rules.
class _Columns(nn.Linear):
    """Makes this rank's share of the outputs."""

    cuts = (("weight", 0), ("bias", 0))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, _local(self.weight), _local(self.bias))


class _Rows(nn.Linear):
    """Takes this rank's share of the inputs."""

    cuts = (("weight", 1),)

    def forward(self, x: Tensor) -> Tensor:
        total = _add_up(functional.linear(x, _local(self.weight)))
        return total if self.bias is None else total + self.bias


class _Norm(nn.RMSNorm):
    """An RMS norm over all heads, of which this rank has some."""

    cuts = (("weight", 0),)
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        squares = _add_up(x.float().square().sum(dim=-1, keepdim=True))
        scale = (squares / self.normalized_shape[0] + self.eps).rsqrt()
        return (x * scale * _local(self.weight)).to(x.dtype)


def _local(weight: Any) -> Any:
    return None if weight is None else weight.to_local()


def _split_heads(attention: Any, mesh: DeviceMesh) -> None:
    layers, width = dict(attention.named_modules()), attention.to_q.out_features
    for names, kind in (INTO_HEADS, _Columns), (OUT_OF_HEADS, _Rows):
        for name in filter(layers.__contains__, names):
            _cut(layers[name], kind, mesh)
    for name in filter(layers.__contains__, HEAD_NORMS):
        if len(layers[name].weight) == width:
            _cut(layers[name], _Norm, mesh)
    attention.heads //= mesh.size()


def _cut(layer: Any, kind: Any, mesh: DeviceMesh) -> None:
    recast(kind, layer)
    for name, dim in kind.cuts:
        if (whole := getattr(layer, name)) is not None:
            own = whole.chunk(mesh.size(), dim)[mesh.get_local_rank()]
            own = own.clone(memory_format=torch.contiguous_format)
            cut = DTensor.from_local(
                own, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride()
            )
            setattr(layer, name, nn.Parameter(cut, requires_grad=False))


def _shard(module: nn.Module, ranks: Mesh) -> None:
    """Only matrices: the rest is small, of mixed precision, and may be read at any time."""
    matrices = {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
    hybrid = ranks.weights["copy"].size() > 1
    fully_shard(
        module,
        mesh=ranks.weights["copy", "shard"] if hybrid else ranks.weights["shard"],
        reshard_after_forward=True,
        ignored_params=set(module.parameters()) - matrices,
    )


def _gather_ahead(blocks: list[Any], ranks: Mesh) -> None:
    """Gather the next block's weights while one runs."""
    # FSDP sets itself up in the first call of its outermost module, and no family makes that call.
    root = nn.Identity()
    root.add_module("blocks", nn.ModuleList(blocks))
    _shard(root, ranks)
    root(torch.empty(0, device=ranks.device))
    ahead: list[Any] = []

    def before(index: int, block: Any, args: Any) -> None:
        # A pass that was cut short leaves a block on its way, and an adapter may have changed it.
        for unused in ahead if index == 0 else ():
            unused.unshard()
            unused.reshard()
        ahead[:] = blocks[index + 1 : index + 2]
        for each in (block, *ahead):
            each.unshard(async_op=True)

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(before, index), prepend=True)
    for unit in (each for each in root.modules() if hasattr(each, "reshard")):
        unit.register_forward_hook(lambda unit, *_: unit.reshard(), always_call=True)  # or on error
