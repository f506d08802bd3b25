"""TF32 for the simulated device, so that tests without a GPU can meet a GPU's rounding."""

import torch

from lightning_devguard.compat.patching import patched
from lightning_devguard.simulation.kernels import _Kernel

# The arguments that TF32 rounds, by operator.
ROUNDED = {
    "mm": {"self", "mat2"},
    "bmm": {"self", "mat2"},
    "addmm": {"mat1", "mat2"},
    "baddbmm": {"batch1", "batch2"},
    "convolution": {"input", "weight"},
    "convolution_backward": {"grad_output", "input", "weight"},
    "_native_multi_head_attention": {"qkv_weight", "proj_weight"},
    "_transformer_encoder_layer_fwd": {"qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2"},
}


def tf32_rounding():
    """Round float32 matmul and convolution inputs on the device to 10 mantissa bits, as TF32 does.

    In the fused inference path of Transformer layers, only the weights are rounded. The rounding is patched into the
    device's kernels, because a dispatch mode would be visible to the code under test and would cover only one thread.
    """
    to_host = _Kernel.to_host

    def to_rounded_host(kernel, value, key, args):
        host = to_host(kernel, value, key, args)
        # As on a GPU, whoever turns torch's TF32 switch off gets plain float32.
        is_on = torch.backends.cudnn.conv.fp32_precision == "tf32"
        if is_on and key in ROUNDED.get(kernel.name, ()) and host.dtype == torch.float32:
            rounded = ((host.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
            return torch.where(host.isnan(), host, rounded)
        return host

    return patched(_Kernel, "to_host", to_rounded_host)
