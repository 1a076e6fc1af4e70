"""Check that one fused op gives the same result as a site's fc, add and layer norm."""

import math

import torch

from toolkit.fusion import nodes
from toolkit.fusion.nodes import arguments, describe, same_shape, value
from toolkit.fusion.pattern import Match, NotFusible, norm_rank


def check(match: Match, in_autocast: bool) -> None:
    """Raise NotFusible with the first condition that `match` breaks."""
    _check_shapes(match)
    _check_readers(match)
    _check_dtypes(match, in_autocast)


def check_device(tensor: torch.Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise NotFusible(f"the fused op has no kernel for {tensor.device.type}")


def _check_shapes(match: Match) -> None:
    fc_shape, addend_shape = value(match.fc.chain[0]).shape, value(match.addend).shape
    if not same_shape(fc_shape, addend_shape):
        raise NotFusible(
            f"the addend's shape {list(addend_shape)} is not the fc result's {list(fc_shape)}"
        )
    width = math.prod(value(match.norm).shape[-norm_rank(match.norm) :])
    if not same_shape([width], [match.fc.width]):
        raise NotFusible(f"the normalised width {width} is not the fc's width {match.fc.width}")
    if same_shape([width], [0]):
        raise NotFusible("the fc result is empty")


def _check_readers(match: Match) -> None:
    if match.addend in match.chain:
        raise NotFusible("the fc result is also the addend")
    for node in match.chain:
        for user in node.users:
            if user in (*match.chain, match.norm, match.stats) or nodes.is_assertion(user):
                continue
            what = "fc result" if node in match.fc.chain else "sum"
            raise NotFusible(f"the {what} is also read by {describe(user)}")
    operands = (match.fc.bias, *(arguments(match.norm)[name] for name in ("weight", "bias")))
    if any(operand in match.chain for operand in operands):
        raise NotFusible("an intermediate result is also a bias, scale or shift")


def _check_dtypes(match: Match, in_autocast: bool) -> None:
    """The op may round less often than the three did, but never anywhere else."""
    fc, product = match.fc, value(match.fc.chain[-1])
    check_device(product)
    operands = [value(node) for node in (fc.x, fc.weight, fc.bias, match.addend) if node]
    if not product.is_floating_point() or any(t.layout != torch.strided for t in operands):
        raise NotFusible("the fc is not a product of dense float tensors")
    if (result := value(fc.chain[0]).dtype) != product.dtype:
        raise NotFusible(f"the {result} bias widens the {product.dtype} product; use a Linear")
    if not in_autocast and any(t.dtype != product.dtype for t in operands[:-1]):
        raise NotFusible(
            "the fc mixes dtypes outside an autocast block; if autocast was on during the export, "
            "enter it inside forward() instead"
        )
    if value(match.add).dtype != torch.promote_types(product.dtype, operands[-1].dtype):
        raise NotFusible(f"the in-place add narrows the sum to {value(match.add).dtype}")
