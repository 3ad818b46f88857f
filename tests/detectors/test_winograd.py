"""Winograd's convolution, compared with a direct one in float64."""

import pytest
import torch
from torch import nn

from fairad.embeddings.winograd import WinogradConv2d, convert_to_winograd


@pytest.mark.parametrize("image_shape", [(16, 16), (13, 22), (1, 70), (5, 5)])
def test_winograd_convolution_matches_direct_convolution(image_shape):
    torch.manual_seed(0)
    conv = nn.Conv2d(64, 24, 3, padding=1).requires_grad_(False)
    inputs = torch.rand(2, 64, *image_shape)
    expected = torch.conv2d(inputs.double(), conv.weight.double(), conv.bias.double(), padding=1)
    torch.testing.assert_close(WinogradConv2d(conv)(inputs).double(), expected, rtol=0, atol=5e-6)


def test_conversion_replaces_only_supported_convolutions_in_a_copy():
    unsupported_options = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"bias": False}, {"padding_mode": "reflect"}]
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1, **options) for options in [{}, *unsupported_options]))
    assert [type(layer) for layer in convert_to_winograd(network)] == [WinogradConv2d, *[nn.Conv2d] * 5]
    assert type(network[0]) is nn.Conv2d
