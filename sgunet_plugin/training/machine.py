"""Whether the machine that trains can do so in bfloat16."""

import torch


def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def trains_in_bfloat16(network: torch.nn.Module, device: torch.device) -> bool:
    """On a CPU, oneDNN's 3D convolution gives wrong weight gradients for a volume smaller than its kernel."""
    has_3d = any(isinstance(layer, torch.nn.Conv3d) for layer in network.modules())
    return has_bfloat16(device) and not (has_3d and device.type == "cpu")
