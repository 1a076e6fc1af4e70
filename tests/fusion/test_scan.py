"""Fused against unfused on 300 drawn shapes, and proof that the same scan can fail."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit import ops
from toolkit.fusion import fuse
from toolkit.fusion.fc_op import FC_ADD_LAYER_NORM

EXAMPLES = 300
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Example:
    shape: tuple
    row_axes: int
    n: int
    bias_shape: tuple
    addend_shape: tuple
    axis: int
    begin: int
    activation: str
    return_stats: bool
    seed: int = field(compare=False)

    @property
    def fc_shape(self):
        return (*self.shape[: self.row_axes], self.n)

    @property
    def width(self):
        return math.prod(self.fc_shape[self.begin :])

    @property
    def broadcasts(self):
        """`axis=0` appends axes of size 1 to the addend, before the add sees it."""
        missing = len(self.fc_shape) - len(self.addend_shape)
        return self.addend_shape + (1,) * missing * (self.axis == 0) != self.fc_shape

    @property
    def fusable(self):
        return not self.broadcasts and self.width == self.n

    def tensors(self):
        generator = torch.Generator().manual_seed(self.seed)
        k = math.prod(self.shape[self.row_axes :])
        shapes = self.shape, (k, self.n), self.bias_shape, self.addend_shape, self.width, self.width
        x, weight, *rest = (torch.randn(shape, generator=generator) for shape in shapes)
        return x, weight / math.sqrt(k), *rest


@st.composite
def examples(draw):
    # Hypothesis draws only a seed. Its own integers repeat a few small shapes, and are mixed with
    # constants from whatever source is imported, so unrelated edits would change the examples.
    random = Random(draw(st.binary(min_size=16, max_size=16)))
    rank, row_axes = random.choice([(r, c) for r in range(2, 6) for c in range(1, r)])
    shape, n = tuple(random.randint(1, 8) for _ in range(rank)), random.randint(1, 8)
    axis = random.choice([-1, 0])
    addend_shape = fc_shape = (*shape[:row_axes], n)
    if random.random() < 0.12:
        kept = random.randint(1, row_axes)
        addend_shape = fc_shape[:kept] if axis == 0 else fc_shape[-kept:]
    begin = random.choice([-1, row_axes]) if random.random() < 0.55 else random.randint(1, row_axes)
    bias_shape, activation = random.choice([(n,), (1, n)]), random.choice(["", "relu"])
    stats, values = random.random() < 0.5, random.getrandbits(32)
    return Example(
        shape, row_axes, n, bias_shape, addend_shape, axis, begin, activation, stats, values
    )


class Model(torch.nn.Module):
    def __init__(self, example):
        super().__init__()
        self.options = {
            "in_num_col_dims": example.row_axes,
            "activation": example.activation,
            "axis": example.axis,
            "begin_norm_axis": example.begin,
            "return_stats": example.return_stats,
        }

    def forward(self, *tensors):
        results = ops.fc_add_layer_norm(*tensors, **self.options)
        return results if self.options["return_stats"] else (results,)


def check(example):
    model, tensors = Model(example), example.tensors()
    program = torch.export.export(model, tensors)
    fusion = fuse(program)
    if example.fusable:
        aligning = ["aten.reshape"] * (example.addend_shape != example.fc_shape)
        assert fusion.ops == [*aligning, "opgauge.fused_fc_add_layer_norm"]
    else:
        assert fusion.module.code == program.module().code
        assert ("addend's shape" if example.broadcasts else "width") in (fusion.reason)
    return fusion.module, model, tensors


def scan(run=lambda module, tensors: module(*tensors)):
    seen = []

    @seed(0)
    @settings(
        max_examples=EXAMPLES,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(examples())
    def fused_equals_unfused(example):
        fused, model, tensors = check(example)
        torch.testing.assert_close(
            run(fused, tensors), model(*tensors), rtol=TOLERANCE, atol=TOLERANCE
        )
        seen.append(example)

    fused_equals_unfused()
    return seen


@pytest.mark.slow
def test_fused_equals_unfused_on_varied_shapes():
    seen = scan()
    assert len(seen) == EXAMPLES
    assert len(set(seen)) >= 0.97 * EXAMPLES
    assert len({example.shape for example in seen}) >= 0.8 * EXAMPLES
    fused = [example for example in seen if example.fusable]
    assert 0.68 <= len(fused) / EXAMPLES <= 0.82

    def spread(feature):
        return {value for value, count in Counter(map(feature, fused)).items() if count >= 5}

    assert spread(lambda e: len(e.shape)) == {2, 3, 4, 5}
    assert spread(lambda e: e.row_axes) == {1, 2, 3, 4}
    assert spread(lambda e: e.n) == spread(lambda e: e.shape[0]) == set(range(1, 9))
    assert len(spread(lambda e: (len(e.bias_shape), e.axis, e.activation))) == 8
    assert spread(lambda e: e.return_stats) == {False, True}
    assert any(0 < e.begin < e.row_axes for e in fused), "a norm over axes of size 1 and n"
    assert sum(e.width != e.n for e in seen) >= 15
    assert sum(e.broadcasts for e in seen) >= 15


class DropTheBias(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is FC_ADD_LAYER_NORM:
            args = (*args[:2], None, *args[3:])
        return op(*args, **(kwargs or {}))


def test_the_scan_fails_when_the_fused_op_drops_the_fc_bias():
    def run(module, tensors):
        with DropTheBias():
            return module(*tensors)

    with pytest.raises(AssertionError, match="not close"):
        scan(run)
