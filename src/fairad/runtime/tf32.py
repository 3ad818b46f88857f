"""Disable TF32, whose 10-bit mantissa makes a score on an NVIDIA GPU depend on the batch."""

import os
import sys


def disable_tf32() -> None:
    """Disable TF32 in this process and its children, without importing a framework."""
    # cuBLAS and cuDNN read this, so it also covers a framework that is imported later.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # The kernels that torch.compile and XLA generate follow only their framework's flags.
    if torch := sys.modules.get("torch"):
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.config.experimental.enable_tensor_float_32_execution(False)
