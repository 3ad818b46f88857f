"""The common ResNets (He et al., 2016), with timm's parameter names. This avoids timm's import of over a second."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

LAYER_NAMES = ("act1", "layer1", "layer2", "layer3", "layer4")

_STEM_CHANNELS = 64


@dataclass(frozen=True)
class ResNetConfig:
    """The channel counts are those of the first stage, and double with each stage."""

    block_counts: tuple[int, ...]
    """The number of residual blocks in each of the four stages."""
    kernel_sizes: tuple[int, ...]
    """The kernel size of each convolution in a block."""
    hidden_channels: int = 64
    out_channels: int = 64


RESNET_CONFIGS = {
    "resnet18": ResNetConfig((2, 2, 2, 2), (3, 3)),
    "resnet50": ResNetConfig((3, 4, 6, 3), (1, 3, 1), out_channels=256),
    "wide_resnet50_2": ResNetConfig((3, 4, 6, 3), (1, 3, 1), hidden_channels=128, out_channels=256),
}


class ResNet(nn.Module):
    """Returns the feature maps at `output_indices` of `LAYER_NAMES`, in network order. Deeper stages are not built."""

    def __init__(self, config: ResNetConfig, output_indices: Sequence[int]) -> None:
        super().__init__()
        self._output_indices = sorted(set(output_indices))
        self.conv1, self.bn1 = _create_conv_and_norm(3, _STEM_CHANNELS, kernel_size=7, stride=2)
        in_channels = _STEM_CHANNELS
        for stage_index, block_count in enumerate(config.block_counts[: max(output_indices)]):
            hidden_channels = config.hidden_channels << stage_index
            out_channels = config.out_channels << stage_index
            blocks = []
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(_ResidualBlock(config.kernel_sizes, in_channels, hidden_channels, out_channels, stride))
                in_channels = out_channels
            self.add_module(LAYER_NAMES[stage_index + 1], nn.Sequential(*blocks))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        outputs = [self.bn1(self.conv1(pixels)).relu_()]
        features = nn.functional.max_pool2d(outputs[0], 3, stride=2, padding=1)
        for name in LAYER_NAMES[1 : self._output_indices[-1] + 1]:
            features = self.get_submodule(name)(features)
            outputs.append(features)
        return [outputs[index] for index in self._output_indices]


class _ResidualBlock(nn.Module):
    """A basic or a bottleneck block. The first 3×3 convolution has the stride."""

    def __init__(
        self, kernel_sizes: Sequence[int], in_channels: int, hidden_channels: int, out_channels: int, stride: int
    ) -> None:
        super().__init__()
        self._conv_count = len(kernel_sizes)
        channels = [in_channels, *[hidden_channels] * (self._conv_count - 1), out_channels]
        for index, kernel_size in enumerate(kernel_sizes):
            conv_stride = stride if index == kernel_sizes.index(3) else 1
            conv, norm = _create_conv_and_norm(channels[index], channels[index + 1], kernel_size, conv_stride)
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(f"bn{index + 1}", norm)
        self.downsample = nn.Sequential()  # the identity while it is empty
        if in_channels != out_channels:
            self.downsample.extend(_create_conv_and_norm(in_channels, out_channels, 1, stride))

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs
        for conv_number in range(1, self._conv_count + 1):
            features = self.get_submodule(f"conv{conv_number}")(features)
            features = self.get_submodule(f"bn{conv_number}")(features)
            if conv_number == self._conv_count:
                features += self.downsample(inputs)
            features.relu_()
        return features


def _create_conv_and_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False, device="meta")
    return conv, nn.BatchNorm2d(out_channels, device="meta")
