"""diffusers' VAE, decoding into runs of frames as they are made, and encoding without repeats.

The stock decoder also works in runs, but joins them again after each one, and copies the input of
every convolution three times to cache, extend and pad it. Here activations are
[frames, height, width, channels], the order in which cuDNN convolves, and cuDNN does the padding.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor, nn
from torch.nn import functional

from kinoray.accel.channels_last import normalise, pointwise

RUN_LATENTS = 2048
"""Latent positions in a run. From 480p upwards that is one latent frame."""


def prepare(vae: Any) -> None:
    for layer in vae.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            order = torch.channels_last if layer.weight.ndim == 4 else torch.channels_last_3d
            layer.weight.data = layer.weight.data.to(memory_format=order)


def decode_runs(vae: Any, latents: Tensor, fused: bool = False) -> Iterator[Tensor]:
    """[channels, frames, height, width] latents in, runs of [3, frames, height, width] out."""
    decoder, stream = vae.decoder, _Stream(fused)
    clip = pointwise(vae.post_quant_conv, latents.permute(1, 2, 3, 0))
    length = max(1, RUN_LATENTS // clip[0, ..., 0].numel())
    # The first latent frame stands for one picture and the others for several, so it goes alone.
    for index, x in enumerate(clip.tensor_split(list(range(1, len(clip), length)))):
        x = stream.middle(decoder.mid_block, stream.convolve(decoder.conv_in, x))
        for block in decoder.up_blocks:
            x = stream.up_block(block, x, opens_clip=index == 0)
        x = stream.convolve(decoder.conv_out, x, decoder.norm_out)
        yield unpatchify(_channels_first(x), vae.config.patch_size or 1)[0]


def encode_guides(
    vae: Any, pictures: Mapping[int, Tensor], frames: int, fused: bool = False
) -> Tensor:
    """The latents of a grey clip with [3, height, width] pictures on some frames, by Wan2.1's VAE.

    A causal layer looks only a few frames back. Once its input has been the same for that long, so
    is its output, and it is left out until the next picture. The layers that settle first are those
    at full resolution, which cost the most.
    """
    stream, group = _Stream(fused), vae.config.scale_factor_temporal
    layers = stream.encoder_layers(vae.encoder)
    grey = torch.zeros_like(next(iter(pictures.values())))
    latents, settled, held, repeats = [], 0, None, 0
    for run in [range(1), *(range(start, start + group) for start in range(1, frames, group))]:
        is_grey = len(run) == group and pictures.keys().isdisjoint(run)
        if not is_grey:
            settled, held, repeats = 0, None, 0
        x = held
        if x is None:
            x = torch.stack([pictures.get(frame, grey).permute(1, 2, 0) for frame in run])
        for index, (layer, reach) in enumerate(layers[settled:], settled):
            # `repeats` counts the frames before this run that were as it is, for the next layer.
            entering, x = len(x), layer(x)
            if is_grey and index == settled:
                if repeats >= reach:
                    settled, held, repeats = index + 1, x, 0
                else:
                    repeats += entering
        latents.append(x)
    moments = pointwise(vae.quant_conv, torch.cat(latents))
    return _channels_first(moments[..., : vae.config.z_dim])


class _Stream:
    """The frames that each causal convolution keeps between runs. They end with the clip."""

    def __init__(self, fused: bool) -> None:
        """With `fused`, the work between convolutions is done by our kernels, on a GPU."""
        self._join: Callable[..., Tensor] = _join_fused if fused else _join
        self._past: dict[nn.Module, Tensor] = {}

    def convolve(self, causal: Any, x: Tensor, norm: Any = None) -> Tensor:
        """With `norm`, normalise and activate first."""
        x = self._product(causal, x, None, norm)
        return self._join(x, causal.bias, None, None, x)

    def residual(self, resnet: Any, x: Tensor) -> Tensor:
        branch = self._product(resnet.conv1, x, None, resnet.norm1)
        branch = self._product(resnet.conv2, branch, resnet.conv1.bias, resnet.norm2)
        skip = x if resnet.in_dim == resnet.out_dim else pointwise(resnet.conv_shortcut, x)
        return self._join(branch, resnet.conv2.bias, skip, None, branch)

    def _product(self, causal: Any, x: Tensor, bias: Tensor | None, norm: Any) -> Tensor:
        """Without the layer's own bias, which takes a pass. `bias` is that of the layer before."""
        frames = x.new_empty(len(x) + 2, *x.shape[1:])
        frames[:2] = self._past.pop(causal, 0)
        if norm is None:
            frames[2:] = x
        else:
            self._join(x, bias, None, norm, frames[2:])
        self._past[causal] = frames[-2:].clone()
        padding = 0, causal.kernel_size[1] // 2, causal.kernel_size[2] // 2
        product = functional.conv3d(_channels_first(frames), causal.weight, padding=padding)
        return _channels_last(product).contiguous()

    def middle(self, block: Any, x: Tensor) -> Tensor:
        first, *rest = block.resnets
        x = self.residual(first, x)
        for attention, resnet in zip(block.attentions, rest, strict=True):
            x = self.residual(resnet, _channels_last(attention(_channels_first(x))).contiguous())
        return x

    def encoder_layers(self, encoder: Any) -> list[tuple[Callable[[Tensor], Tensor], int]]:
        """Each with the number of earlier frames that it depends on."""
        down = [
            (partial(self.downsample, each), int(hasattr(each, "time_conv")))
            if hasattr(each, "resample")
            else (partial(self.residual, each), 4)
            for each in encoder.down_blocks
        ]
        return [
            (partial(self.convolve, encoder.conv_in), 2),
            *down,
            (partial(self.middle, encoder.mid_block), 4 * len(encoder.mid_block.resnets)),
            (partial(self.convolve, encoder.conv_out, norm=encoder.norm_out), 2),
        ]

    def downsample(self, resampler: Any, x: Tensor) -> Tensor:
        x = resampler.resample(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if (halving := getattr(resampler, "time_conv", None)) is None:
            return x
        past, self._past[halving] = self._past.get(halving), x[-1:].clone()
        if past is None:  # The clip's first frame stands alone.
            return x
        frames = _channels_first(torch.cat([past, x]))
        return _channels_last(
            functional.conv3d(frames, halving.weight, halving.bias, halving.stride)
        )

    def up_block(self, block: Any, x: Tensor, opens_clip: bool) -> Tensor:
        """Wan2.1's VAE lists its one upsampler. Wan2.2's adds a shortcut around the block."""
        shortcut = getattr(block, "avg_shortcut", None)
        upsamplers = [block.upsampler] if shortcut else getattr(block, "upsamplers", None) or []
        entering = x
        for resnet in block.resnets:
            x = self.residual(resnet, x)
        for upsampler in upsamplers:
            if upsampler.mode == "upsample3d" and not opens_clip:
                pairs = self.convolve(upsampler.time_conv, x).unflatten(-1, (2, -1))
                x = pairs.movedim(3, 1).flatten(0, 1)
            doubled = functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2.0)
            layer = upsampler.resample[1]
            x = functional.conv2d(doubled, layer.weight, padding=1).permute(0, 2, 3, 1).contiguous()
            x = self._join(x, layer.bias, None, None, x)
        return x.add_(_spread(shortcut, entering)[-len(x) :]) if shortcut else x


def _join(x: Tensor, bias: Tensor | None, skip: Tensor | None, norm: Any, out: Tensor) -> Tensor:
    """Add to `x` in place. With `norm`, the sum is normalised and activated into `out`."""
    for each in bias, skip:
        if each is not None:
            x += each
    return x if norm is None else torch.ops.aten.silu.out(normalise(norm, x), out=out)


def _join_fused(
    x: Tensor, bias: Tensor | None, skip: Tensor | None, norm: Any, out: Tensor
) -> Tensor:
    from kinoray.accel import fused

    skip = None if skip is None else skip.contiguous()
    return fused.join(x.contiguous(), bias, skip, None if norm is None else norm.gamma, out)


def _spread(shortcut: Any, x: Tensor) -> Tensor:
    """Repeat the channels, and turn them into frames and pixels."""
    frames, height, width, _ = x.shape
    in_time, in_space = shortcut.factor_t, shortcut.factor_s
    x = x.repeat_interleave(shortcut.repeats, dim=-1)
    x = x.unflatten(-1, (-1, in_time, in_space, in_space)).permute(0, 4, 1, 5, 2, 6, 3)
    return x.reshape(frames * in_time, height * in_space, width * in_space, -1)


def _channels_first(x: Tensor) -> Tensor:
    return x[None].permute(0, 4, 1, 2, 3)


def _channels_last(x: Tensor) -> Tensor:
    return x[0].permute(1, 2, 3, 0)
