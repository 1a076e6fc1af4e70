"""The narrow types that this processor has instructions for."""

import platform

import torch


def exact_weight_bits() -> int:
    """The widest weights whose products with uint8 activations are summed without overflow.

    Before VNNI, x86 adds each two products in 16 bits, and saturates.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 8
    features = torch.cpu.get_capabilities()
    return 8 if features.get("avx512_vnni") or features.get("avx_vnni") else 7


def has_bf16() -> bool:
    return _has("avx512_bf16", "amx_bf16", "bf16")


def has_fp16() -> bool:
    return _has("avx512_fp16", "amx_fp16", "fp16_arith")


def _has(*features: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, features))
