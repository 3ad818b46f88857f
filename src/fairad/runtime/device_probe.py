"""Test whether torch can compute on a device. It reports a GPU as available even if it has no kernels for it."""

from functools import cache

import torch


@cache
def find_device_error(device_type: str) -> str | None:
    """Return the first line of the error that a convolution or a matrix product raises on the device, or None."""
    try:
        pixels = torch.ones(1, 3, 8, 8, device=device_type)
        features = torch.nn.functional.conv2d(pixels, pixels.new_ones(4, 3, 3, 3))
        (features @ features).sum().item()  # reading the value raises any asynchronous error
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None
