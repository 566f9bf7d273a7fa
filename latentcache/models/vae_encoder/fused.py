"""The encoders of the AutoencoderKL, Qwen-Image and Wan classes, rebuilt from their weights for speed.

Each rewrite is exact:
- The image and every filter are turned by 180°. The padding below and to the right that a downsampler needs then falls
  above and to the left, where a convolution supplies it without a padded copy.
- A still has only zeros before it in time, so a causal 3-D convolution is a 2-D one with its last slice.
- Only norms and linear layers read the residual stream, so it can be scaled by a power of two to fit float16.
- The attention's scale is multiplied into the query's weights.
- The last two convolutions are multiplied together, and lose the channels that are not stored.

The built-in model's encoder is here too, as one convolution.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from latentcache.models.vae.architectures import VaeModule, kind_named
from latentcache.models.vae.builtin import BLOCK, LOGVAR, whole_number_basis
from latentcache.models.vae_encoder.layers import Conv, Features, GroupNorm, Norm, RmsNorm
from latentcache.models.vae_encoder.operators import Operators
from latentcache.models.vae_encoder.transfer import with_padding

Stage = Callable[[Features], Features]
Layer: TypeAlias = Any  # any module within a VAE

# In one step on a GPU: eight frames of 832×480. Longer steps copy fewer kept frames, and fill the device.
_STEP_PIXELS = 2**22
_LAYERS = {
    *("Conv2d", "Linear", "GroupNorm", "SiLU", "Dropout", "Identity", "ZeroPad2d", "ModuleList", "Sequential"),
    *("Encoder", "DownEncoderBlock2D", "UNetMidBlock2D", "ResnetBlock2D", "Downsample2D", "Attention"),
    *("WanResidualDownBlock", "AvgDown3D"),
    *(
        family + layer
        for family in ("QwenImage", "Wan")
        for layer in (
            "Encoder3d",
            "MidBlock",
            "ResidualBlock",
            "AttentionBlock",
            "Resample",
            "CausalConv3d",
            "RMS_norm",
        )
    ),
}


def can_fuse(vae: VaeModule) -> bool:
    """Return False for anything that the rebuilt encoder would not reproduce, such as a subclass, a LoRA or a hook."""
    if kind_named(type(vae).__name__).fastest_path != "fused" or vars(vae).keys() & {"encode", "_encode"}:
        return False
    layers = [*vae.encoder.modules(), *(vae.quant_conv.modules() if vae.quant_conv else ())]
    return are_plain(layers, _LAYERS)


def are_plain(layers: Iterable[Layer], names: set[str]) -> bool:
    """Return whether each layer is of one of these classes, and runs only that class's code."""
    return all(
        type(layer).__name__ in names
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
        and getattr(layer, "padding_mode", "zeros") == "zeros"
        for layer in layers
    )


class Fused:
    """Maps (B, H, W, 3) bytes to raw latents. `scale` multiplies the residual stream."""

    def __init__(
        self,
        vae: VaeModule,
        operators: Operators,
        device: torch.device,
        dtype: torch.dtype,
        logvar: bool,
        scale: float = 1.0,
    ) -> None:
        self.operators, self.device, self.dtype, self.logvar, self.scale = operators, device, dtype, logvar, scale
        self.grouped = hasattr(vae.encoder, "conv_norm_out")  # GroupNorms, where Wan has RMS norms
        self.patch = 1 if self.grouped else vae.config.get("patch_size") or 1
        encoder = vae.encoder
        self.wide = _around_attention(encoder) if self.grouped else []
        self.stem = self._stem(encoder.conv_in)
        self.blocks = [list(self._stages(block)) for block in (*encoder.down_blocks, encoder.mid_block)]
        self.last_norm = self._norm(encoder.conv_norm_out if self.grouped else encoder.norm_out)
        self.head = self._head(encoder.conv_out, vae.quant_conv)

    def __call__(self, images: Tensor) -> Tensor:
        x = self._begin(self._pixels(images))
        for stage in chain(*self.blocks):
            x = stage(x)
        return self._upright(self.head(self.operators.normalise(x, self.last_norm, self.dtype)))

    def _begin(self, pixels: Tensor) -> Features:
        """Run the stem. Channels of ones carry its bias."""
        pixels = functional.pad(pixels, (0, self.stem.inputs - pixels.shape[3]), value=1.0).contiguous()
        return self.operators.convolve(Features(pixels), self.stem)

    def _upright(self, turned: Tensor) -> Tensor:
        """Turn the head's output back into the latent, with its channels second."""
        latents = turned.flip(-3, -2).movedim(-1, 1)
        if self.logvar:
            latents.chunk(2, dim=1)[1].clamp_(-30, 20)
        return latents

    def _pixels(self, images: Tensor) -> Tensor:
        """Return (byte − 127.5) / 128, which 16-bit formats hold exactly."""
        if self.patch > 1:  # in Wan's order: colour, column, row
            patches = images.unflatten(2, (-1, self.patch)).unflatten(1, (-1, self.patch))
            images = patches.permute(0, 1, 3, 5, 4, 2).flatten(3)
        return images.flip(1, 2).to(self.dtype).sub_(127.5).div_(128)

    def _stem(self, layer: Layer) -> Conv:
        weight = self._filters(layer) * (128 / 127.5)
        if weight.ndim == 5:  # its frames come side by side, as further colours
            weight = weight.movedim(1, 3).flatten(3)
        colours = weight.shape[3]
        weight = functional.pad(weight, (0, 1 + -(colours + 1) % self.operators.channel_multiple))
        weight[:, 1, 1, colours] = _bias(layer)
        return self._conv(weight * self.scale, None)

    def _head(self, layer: Layer, mixer: Layer) -> Conv:
        weight, bias = self._filters(layer), _bias(layer)
        if mixer is not None:
            matrix = self._filters(mixer).flatten(1)
            weight, bias = torch.tensordot(matrix, weight, 1), matrix @ bias + _bias(mixer)
        kept = len(bias) if self.logvar else len(bias) // 2
        return self._conv(weight[:kept], bias[:kept])

    def _stages(self, block: Layer) -> Iterator[Stage]:
        if hasattr(block, "conv1"):
            yield self._resnet(block)
        elif hasattr(block, "to_q"):
            yield self._attention(block.group_norm, [block.to_q, block.to_k, block.to_v], block.to_out[0])
        elif hasattr(block, "to_qkv"):
            yield self._attention(block.norm, [block.to_qkv], block.proj)
        elif hasattr(block, "resample"):
            yield from self._resample(block)
        elif hasattr(block, "avg_shortcut"):
            yield self._bypassed(block)
        elif hasattr(block, "attentions"):
            first, second = block.resnets
            for layer in filter(None, (first, *block.attentions, second)):
                yield from self._stages(layer)
        else:
            yield from map(self._resnet, block.resnets)
            yield from (self._downsampler(layer.conv) for layer in block.downsamplers or ())

    def _resnet(self, block: Layer) -> Stage:
        norm1, norm2 = self._norm(block.norm1), self._norm(block.norm2)
        conv1, conv2 = replace(self._scaled(block.conv1), inner=True), self._scaled(block.conv2)
        shortcut = None
        if hasattr(block.conv_shortcut, "weight"):
            shortcut = self._conv(self._filters(block.conv_shortcut), None)
            conv2 = replace(conv2, bias=self._float((_bias(block.conv2) + _bias(block.conv_shortcut)) * self.scale))

        def resnet(x: Features) -> Features:
            inner = self._convolve(x, conv1, norm1)
            onto = self.operators.apply(x.values, shortcut) if shortcut else x.values
            return self._convolve(inner, conv2, norm2, onto)

        return resnet

    def _convolve(self, x: Features, conv: Conv, norm: Norm, onto: Tensor | None = None) -> Features:
        return self.operators.convolve(x, conv, norm, onto)

    def _attention(self, norm_layer: Layer, projections: list[Layer], output_layer: Layer) -> Stage:
        operators, norm, output = self.operators, self._norm(norm_layer, silu=False), self._scaled(output_layer)
        weight = torch.cat([self._filters(layer).flatten(1) for layer in projections])
        bias, channels = torch.cat([_bias(layer) for layer in projections]), weight.shape[1]
        for tensor in (weight, bias):
            tensor[:channels] /= channels**0.5
        weight, bias = weight.to(self.device, self.dtype), bias.to(self.device, self.dtype)

        def attention(x: Features) -> Features:
            tokens = operators.normalise(x, norm, weight.dtype).flatten(1, 2)
            mixed = operators.attend(functional.linear(tokens, weight, bias))
            return operators.convolve(Features(mixed.view(x.values.shape)), output, onto=x.values)

        return attention

    def _resample(self, block: Layer) -> Iterator[Stage]:
        yield self._downsampler(block.resample[1])

    def _downsampler(self, layer: Layer) -> Stage:
        return partial(self.operators.convolve, conv=self._strided(layer))

    def _strided(self, layer: Layer) -> Conv:
        return replace(self._conv(self._filters(layer), _bias(layer) * self.scale), stride=2)

    def _bypassed(self, block: Layer) -> Stage:
        """Build a block of Wan 2.2, which adds an average of its input over space, time and channels."""
        stages = [stage for layer in filter(None, (*block.resnets, block.downsampler)) for stage in self._stages(layer)]
        side, frames, channels = (
            getattr(block.avg_shortcut, name) for name in ("factor_s", "factor_t", "out_channels")
        )

        def bypassed(x: Features) -> Features:
            pooled = functional.avg_pool2d(x.values.permute(0, 3, 1, 2), side).permute(0, 2, 3, 1)
            average = self._in_groups(pooled, frames).flatten(3).unflatten(3, (channels, -1)).mean(4)
            for stage in stages:
                x = stage(x)
            return Features(x.values.add_(average))

        return bypassed

    def _in_groups(self, x: Tensor, frames: int) -> Tensor:
        """Add a last axis of so many frames. A still has empty ones before it."""
        return functional.pad(x[..., None], (frames - 1, 0))

    def _norm(self, layer: Layer, silu: bool = True) -> Norm:
        if isinstance(layer, nn.GroupNorm):
            eps = layer.eps * self.scale**2
            return GroupNorm(self._float(layer.weight), self._float(layer.bias), layer.num_groups, eps, silu)
        return RmsNorm(self._float(layer.gamma).flatten() * layer.scale, silu)

    def _scaled(self, layer: Layer) -> Conv:
        """Build a layer that reads a norm's output and writes at the residual stream's scale."""
        conv = self._conv(self._filters(layer).mul_(self.scale), _bias(layer) * self.scale)
        return replace(conv, wide=layer in self.wide)

    def _filters(self, layer: Layer) -> Tensor:
        """Return a float32 copy of a linear, 2-D or causal 3-D layer's weight as (out, k, k, in), turned by 180°."""
        weight = layer.weight.detach().float()
        if weight.ndim == 5:
            weight = weight[:, :, -1]
        elif weight.ndim == 2:
            weight = weight[..., None, None]
        return weight.permute(0, 2, 3, 1).contiguous().flip(1, 2)

    def _conv(self, weight: Tensor, bias: Tensor | None) -> Conv:
        weight = self.operators.arrange(weight.to(self.device, self.dtype))
        return Conv(weight, None if bias is None else self._float(bias), measured=self.grouped)

    def _float(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, torch.float32).contiguous()


def _around_attention(encoder: Layer) -> list[nn.Module]:
    """List the three layers after which the residual stream stays in float32.

    Rounding it there is most of SDXL's error in float16, and there it is 1/16 of its size.
    """
    [attention], last = encoder.mid_block.attentions, encoder.down_blocks[-1].resnets[-1]
    return [last.conv2, encoder.mid_block.resnets[0].conv2, *(attention.to_out if attention else ())]


def _bias(layer: Layer) -> Tensor:
    return layer.bias.detach().float()


class _Reach(NamedTuple):
    """How a block's output depends on the clip, in frames."""

    back: int  # how far before its own frame it sees
    stride: int


class FusedClips(Fused):
    """Wan's encoder on clips, a few frames at a time: from (B, T, H, W, 3) bytes to raw latents. For one thread.

    Norms, attention and spatial downsamplers stay inside a frame, so to them a step's frames are a batch. Each
    convolution in time keeps its last input frames for the next step, so a step's length changes nothing but speed.
    """

    def __init__(
        self,
        vae: VaeModule,
        operators: Operators,
        device: torch.device,
        dtype: torch.dtype,
        logvar: bool,
        scale: float = 1.0,
    ) -> None:
        super().__init__(vae, operators, device, dtype, logvar, scale)
        self._reaches = list(_reaches(vae.encoder))
        self._kept: defaultdict[Conv, list[Tensor]] = defaultdict(list)

    def __call__(self, images: Tensor, grey: int = 0) -> Tensor:
        """Encode clips that `grey` frames of mid-grey follow."""
        return self._upright(torch.stack([self._encode(clip, len(clip) + grey) for clip in images]))

    def _encode(self, clip: Tensor, frames: int) -> Tensor:
        try:
            return torch.cat(list(self._latents(clip, frames)))
        finally:
            self._kept.clear()

    def _latents(self, clip: Tensor, frames: int) -> Iterator[Tensor]:
        """Yield each step's latents. A block that sees only grey gives one frame from then on, and is not run again."""
        settled, steady = 0, clip
        for start, end in pairwise(self._steps(frames, clip.shape[1] * clip.shape[2])):
            if settled:
                x = Features(steady.repeat((end - start) // self._reaches[settled - 1].stride, 1, 1, 1))
            else:
                x = self._begin(self._with_earlier(clip, start, end))
            for index in range(settled, len(self.blocks)):
                for stage in self.blocks[index]:
                    x = stage(x)
                if end - self._reaches[index].back > len(clip):
                    settled, steady = index + 1, x.values[-1:].clone()
            yield self._end(x)

    def _steps(self, frames: int, pixels: int) -> list[int]:
        """Return where steps begin and end. The first is short, so that the self-check's small clips take two."""
        least = self._reaches[-1].stride
        step = least if self.device.type == "cpu" else least * max(1, _STEP_PIXELS // (least * pixels))
        return [0, *range(1 + least, frames, step), frames]

    def _with_earlier(self, clip: Tensor, start: int, end: int) -> Tensor:
        """Return each frame's pixels after those of the two before it. Beyond either end of the clip they are 0."""
        pixels, before = self._pixels(clip[max(0, start - 2) : end]), max(0, 2 - start)
        pixels = _pad_frames(pixels, before, end - start + 2 - before - len(pixels))
        return torch.cat([pixels[:-2], pixels[1:-1], pixels[2:]], dim=3)

    def _convolve(self, x: Features, conv: Conv, norm: Norm, onto: Tensor | None = None) -> Features:
        y = self.operators.convolve_frames(x, conv, norm, self._kept[conv], onto)
        self._keep(x, conv, norm)
        return y

    def _end(self, x: Features) -> Tensor:
        window = self.operators.window(x, self.last_norm, self._kept[self.head])
        self._keep(x, self.head, self.last_norm)
        return self.head(window)

    def _keep(self, x: Features, conv: Conv, norm: Norm) -> None:
        """Keep the last two frames for the next step. Normalising them again moves no more bytes than a copy would."""
        kept = self._kept[conv]
        for frame in x.values[-2:].split(1):
            buffer = kept.pop(0) if len(kept) == 2 else torch.empty_like(frame)
            kept.append(self.operators.normalise_into(buffer, replace(x, values=frame), norm))

    def _resample(self, block: Layer) -> Iterator[Stage]:
        yield from super()._resample(block)
        if hasattr(block, "time_conv"):
            yield self._halver(self._strided(block.time_conv))

    def _halver(self, conv: Conv) -> Stage:
        def halve(x: Features) -> Features:
            """Halve the frames. A clip's first passes as it is; each later pair, with the frame before, gives one."""
            before, self._kept[conv] = self._kept[conv], [x.values[-1:].clone()]
            if not before:
                return Features(torch.cat([x.values[:1], self.operators.convolve(x, conv).values]))
            return self.operators.convolve(Features(torch.cat([*before, x.values])), conv)

        return halve

    def _in_groups(self, x: Tensor, frames: int) -> Tensor:
        return _pad_frames(x, -len(x) % frames, 0).unflatten(0, (-1, frames)).movedim(1, -1)

    def _filters(self, layer: Layer) -> Tensor:
        """Return a layer's weight. One that reads several frames keeps them all, as (out, frames, k, k, in)."""
        if layer.weight.ndim < 5 or layer.kernel_size[0] == 1:
            return super()._filters(layer)
        return layer.weight.detach().float().movedim(1, -1).contiguous().flip(2, 3)


def _reaches(encoder: Layer) -> Iterator[_Reach]:
    back, stride = encoder.conv_in.kernel_size[0] - 1, 1
    for block in (*encoder.down_blocks, encoder.mid_block):
        for layer in block.modules():
            if isinstance(layer, nn.Conv3d):
                back, stride = back + (layer.kernel_size[0] - 1) * stride, stride * layer.stride[0]
        yield _Reach(back, stride)


def _pad_frames(x: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(x, (0, 0, 0, 0, 0, 0, before, after)) if before or after else x


class BlockTransform:
    """The built-in model as one convolution on bytes.

    Its sums are of whole numbers, and so exact: an image's latent does not depend on its batch or its layout.
    """

    def __init__(self, device: torch.device, logvar: bool) -> None:
        patterns, gains = whole_number_basis()
        padded = functional.pad(patterns, (0, 0, 0, 0, 0, 1)).float().to(device)
        self.filters = {count: padded[:, :count].contiguous(memory_format=torch.channels_last) for count in (3, 4)}
        self.centres = (-127.5 * patterns.sum((1, 2, 3))).float().to(device)
        self.gains = (gains / 127.5).float().view(-1, 1, 1).to(device)
        self.logvar = logvar

    def __call__(self, images: Tensor, grey: int = 0) -> Tensor:
        if images.ndim == 5:  # frame by frame, so that a clip's pixels are never all in float32
            means = [self._mean(frame) for frame in images.unbind(1)]
            mean = torch.stack(means + [torch.zeros_like(means[0])] * grey, dim=2)
        else:
            mean = self._mean(images)
        return torch.cat([mean, torch.full_like(mean, LOGVAR)], dim=1) if self.logvar else mean

    def _mean(self, images: Tensor) -> Tensor:
        pixels = with_padding(images).permute(0, 3, 1, 2).float()
        return functional.conv2d(pixels, self.filters[pixels.shape[1]], self.centres, BLOCK).mul_(self.gains)
