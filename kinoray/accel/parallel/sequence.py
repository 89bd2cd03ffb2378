"""Attention over tokens that are spread over ranks. Tensors are [batch, tokens, heads, head size].

Ulysses trades a rank's tokens of every head for every token of some heads, and back afterwards. A
ring leaves the queries where they are and passes the keys round. Together, each Ulysses group is
one place on the ring. Shares may differ by a token, so nothing is padded and no mask is needed.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from kinoray.accel.attention.dense import attend
from kinoray.accel.lossy import attend_video
from kinoray.accel.operators import opaque
from kinoray.accel.parallel.mesh import Group, joined
from kinoray.accel.torch_private import cpu_attention, cudnn_attention, flash_attention

Partial = tuple[Tensor, Tensor]
"""Attention to some of the keys, and the log of the weight that they got, as [..., 1]."""


# Opaque to the compiler, so that the collectives and the ranks' counts stay out of its graphs.
@opaque("attend_split", lambda query, *_: query.new_empty(query.shape))
def attend_split(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, whole_query: bool
) -> Tensor:
    ranks = joined()
    if ranks.sequence is None or not ranks.counts:
        return attend(query, key, value, lengths)  # fewer tokens than ranks
    if whole_query:
        return _attend_in_place(ranks.sequence, query, key, value)[0].to(query.dtype).contiguous()

    own, width = ranks.counts[ranks.sequence.index], ranks.degrees.ulysses
    places = [ranks.counts[start : start + width] for start in range(0, len(ranks.counts), width)]
    near = places[ranks.sequence.index // width]
    tensors = [query, key, value]
    if ranks.ulysses:
        tensors = _by_heads(ranks.ulysses, tensors, near)
    if lengths is not None:
        lengths = lengths - own + sum(near)
    if ranks.ring:
        mixed = _attend_round(ranks.ring, tensors, lengths, [sum(place) for place in places])
    else:
        mixed = attend_video(tensors[0], tensors[1], tensors[2], lengths)
    return (_by_tokens(ranks.ulysses, mixed, near) if ranks.ulysses else mixed).contiguous()


def _by_heads(group: Group, tensors: list[Tensor], counts: list[int]) -> list[Tensor]:
    own, arrivals = counts[group.index], []
    for tensor in tensors:
        # [ranks x tokens, batch, heads of one rank, head size]
        rows = tensor[:, :own].unflatten(2, (group.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        arrivals.append(group.exchange(rows, [own] * group.size, counts))
    return [
        torch.cat([arrival().transpose(0, 1), group.own(tensor[:, own:], 2)], dim=1)
        for arrival, tensor in zip(arrivals, tensors, strict=True)
    ]


def _by_tokens(group: Group, mixed: Tensor, counts: list[int]) -> Tensor:
    own, split = counts[group.index], sum(counts)
    rows = group.exchange(mixed[:, :split].transpose(0, 1), counts, [own] * group.size)()
    tokens = rows.unflatten(0, (group.size, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)
    if mixed.shape[1] == split:
        return tokens
    return torch.cat([tokens, torch.cat(group.gather(mixed[:, split:]), dim=2)], dim=1)


def _attend_round(
    ring: Group, tensors: list[Tensor], lengths: Tensor | None, counts: list[int]
) -> Tensor:
    own = counts[ring.index]
    query, key, value = (tensor[:, :own] for tensor in tensors)
    whole_query, whole_key, whole_value = (tensor[:, own:] for tensor in tensors)

    def only(rank: int, count: int) -> list[int]:
        return [count * (other == rank % ring.size) for other in range(ring.size)]

    held = torch.stack([key.transpose(0, 1), value.transpose(0, 1)], dim=1)
    total = None
    for hop in range(1, ring.size + 1):
        if hop < ring.size:  # The next keys travel while these are used.
            coming = only(ring.index - 1, counts[ring.index - hop])
            arrival = ring.exchange(held, only(ring.index + 1, len(held)), coming)
        part = _partial(query, *held.permute(1, 2, 0, 3, 4))
        total = part if total is None else _merge(total, part)
        if hop < ring.size:
            held = arrival()
    assert total is not None
    if whole_key.shape[1]:
        rest = _attend_in_place(ring, whole_query, key, value)
        total = torch.cat([total[0], rest[0]], dim=1), torch.cat([total[1], rest[1]], dim=1)
        ends = [whole_key.shape[1]] * len(key) if lengths is None else (lengths - own).tolist()
        items = [
            _partial(tensors[0][i, None], whole_key[i, None, :end], whole_value[i, None, :end])
            for i, end in enumerate(ends)
        ]
        mixed, weight = (torch.cat(each) for each in zip(*items, strict=True))
        total = _merge(total, (mixed, weight))
    return total[0].to(query.dtype)


def _attend_in_place(group: Group, query: Tensor, key: Tensor, value: Tensor) -> Partial:
    """A few queries that every rank has go to the keys. One order of merging keeps ranks equal."""
    parts = group.gather(torch.cat(_partial(query, key, value), dim=-1))
    total, *others = ((part[..., :-1], part[..., -1:]) for part in parts)
    for other in others:
        total = _merge(total, other)
    return total


def _partial(query: Tensor, key: Tensor, value: Tensor) -> Partial:
    """Only the kernels' own operators return the weight."""
    query, key, value = (each.transpose(1, 2).contiguous() for each in (query, key, value))
    if not query.is_cuda:
        made = cpu_attention(query, key, value)
    elif can_use_cudnn_attention(SDPAParams(query, key, value, None, 0.0, False, False)):
        made = cudnn_attention(query, key, value, None, True)
    else:
        made = flash_attention(query, key, value)
    return made[0].transpose(1, 2).float(), made[1].reshape(*query.shape[:3], 1).transpose(1, 2)


def _merge(one: Partial, other: Partial) -> Partial:
    share = torch.sigmoid(other[1] - one[1])
    return one[0].lerp(other[0], share), torch.logaddexp(one[1], other[1])
