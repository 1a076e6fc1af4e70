"""Preparing a model for a precision. A sweep measures, and `tk.inference` deploys, this copy."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from toolkit.base.precisions import Precision
from toolkit.model.copying import Copier, with_data
from toolkit.precision.cast import Recipe, Weight, is_norm, stored_dtype
from toolkit.precision.mixed import Scheme


@dataclass(frozen=True)
class Copy:
    model: nn.Module
    weights: list[Tensor]
    """In the order of the copier's tensors."""
    loss: Callable[[Any], Tensor] | None
    schemes: list[Scheme]
    """Those of the mixed-precision models in it."""


@functools.cache
def recipe_for(precision: Precision) -> Recipe:
    recipe: Recipe = importlib.import_module(f"{__package__}.{precision.recipe}").Recipe(precision)
    return recipe


def weights_of(copier: Copier) -> list[Weight]:
    norms = filter(is_norm, copier.modules)
    in_norms = {id(t) for norm in norms for t in (*norm.parameters(False), *norm.buffers(False))}
    repairs = [scheme.originals for scheme in copier.instances(Scheme)]
    kept = {key for repair in repairs for key in repair.kept()}
    originals = {key: t for repair in repairs for key, t in repair.unrounded().items()}
    return [
        Weight(
            t,
            originals.get(id(t), t).detach(),
            id(t) in in_norms,
            id(t) in kept or not copier.in_model(t),
        )
        for t in copier.tensors
    ]


def prepare(
    copier: Copier, precision: Precision | None, tensors: list[Tensor], loss: Any = None
) -> Copy:
    """Copy the model around these tensors, which hold its weights as the recipe stores them.

    With no precision, a mixed-precision model keeps the casts that it has.
    """
    weights = [with_data(old, new) for old, new in zip(copier.tensors, tensors, strict=True)]
    model, (loss, *schemes) = copier.copy(weights, loss, *copier.instances(Scheme))
    if precision:
        model = recipe_for(precision).transform(model)
        for scheme in schemes:
            scheme.use(precision if precision.is_16_bit else None)
    return Copy(model, weights, loss, schemes)


def changes_model(copier: Copier, precision: Precision) -> bool:
    """Whether `prepare` would give anything but the model as it is."""
    recipe = recipe_for(precision)
    if type(recipe).transform is not Recipe.transform:
        return True
    dtypes = ((weight.tensor.dtype, recipe.storage(weight)) for weight in weights_of(copier))
    return any(stored_dtype(dtype, name) != dtype for dtype, name in dtypes) or any(
        scheme.precision_name != precision.name for scheme in copier.instances(Scheme)
    )
