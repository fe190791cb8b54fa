"""Where bfloat16 products pay. On hardware without them they are far slower than fp32."""

import torch


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
