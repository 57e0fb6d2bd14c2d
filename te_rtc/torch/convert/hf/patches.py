"""A vision model's patch embedding, as one matmul.

cuDNN has no good kernel for a convolution over an image's three channels. Its patches do not
overlap, so each is one row of a linear layer's input.
"""

from torch import Tensor, nn

from te_rtc.torch.convert import skip_reasons
from te_rtc.torch.convert.replacements import Replacement

_MOST_CHANNELS = 4  # of an image


def _takes_patches(conv: nn.Module) -> bool:
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return geometry == (conv.kernel_size, (0, 0), (1, 1), 1)


class FusedPatches(Replacement):
    _prefix = "Fused"

    @classmethod
    def _fits(cls, module: nn.Module) -> bool:
        return (
            type(module) is nn.Conv2d
            and module.in_channels <= _MOST_CHANNELS
            and _takes_patches(module)
            and not skip_reasons.cannot_replace(module)
            and not cls._clash(module)
        )

    def forward(self, input: Tensor) -> Tensor:
        """The result's channels are adjacent in memory, which is how the blocks read them."""
        if not _takes_patches(self):  # a stride is often changed later, for denser features
            return super().forward(input)
        high, wide = self.kernel_size
        patches = input.unfold(-2, high, high).unfold(-2, wide, wide).movedim(-5, -3).flatten(-3)
        return nn.functional.linear(patches, self.weight.flatten(1), self.bias).movedim(-1, -3)
