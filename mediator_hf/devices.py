"""What a device can do."""

import torch

from mediator_hf.runtime.errors import OptionError


def usable_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise OptionError(f"device: {name} cannot be used here ({cause})") from error
    return torch.device(name)


def has_native_bfloat16(device: torch.device) -> bool:
    """Without it, bfloat16 products are far slower than fp32."""
    if device.type == "cpu":
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
