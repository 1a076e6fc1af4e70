"""The pass on models as people write them: it fuses what it may, and never changes a result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.ops.golden import each_case
from toolkit import ops
from toolkit.fusion import fuse

FUSED = "opgauge.fused_fc_add_layer_norm"


class Block(nn.Module):
    """Some layers, and a forward that is `body(self, x, r)`."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        self.fc, self.bare_fc = nn.Linear(6, 6), nn.Linear(6, 6, bias=False)
        self.norm, self.drop = nn.LayerNorm(6), nn.Dropout(0.5)
        self.w, self.b = nn.Parameter(torch.empty(6, 6)), nn.Parameter(torch.empty(6))
        self.table = nn.Parameter(torch.empty(2, 3, 6))
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.eval()

    def forward(self, x, r):
        return self.body(self, x, r)


def inputs(*rows):
    torch.manual_seed(1)
    return tuple(torch.randn(*(rows or (2, 3)), 6) for _ in range(2))


def outcome(module, *rows):
    """Results and inputs, as a model may change either."""
    args = inputs(*rows)
    return module(*args), args


@torch.no_grad()
def fused_with_the_same_results(body):
    program = torch.export.export(Block(body), inputs())
    before = program.graph_module.print_readable(print_output=False)
    fusion = fuse(program)
    assert program.graph_module.print_readable(print_output=False) == before
    torch.testing.assert_close(outcome(fusion.module), outcome(Block(body)))
    if not fusion.count:
        assert fusion.module.code == program.module().code
    return fusion


def autocast(body):
    return torch.autocast("cpu", torch.bfloat16)(body)


def plain(m, x, r):
    return m.norm(m.fc(x) + r)


def add_into_the_fc_result(m, x, r):
    h = m.fc(x)
    h += r
    return m.norm(h)


def add_into_a_temporary(m, x, r):
    h = x * 2
    h += m.fc(h)
    return m.norm(h)


def add_into_a_view_of_a_live_tensor(m, x, r):
    both = torch.stack([x, r])
    return m.norm(both[0].add_(m.fc(x))), both


def add_into_a_tensor_with_a_live_view(m, x, r):
    h = r * 2
    first = h[0]
    return m.norm(h.add_(m.fc(x))), first


def add_into_a_tensor_that_is_read_again(m, x, r):
    h = r * 2
    h += m.fc(x)
    return m.norm(h) * h


def change(what, how=lambda t: t.mul_(2)):
    def body(m, x, r):
        tensors = {"x": x * 1, "addend": r * 1, "other": r * 1, "input": r}
        total = m.fc(x if what == "input" else tensors["x"]) + tensors["addend"]
        changed = how(tensors[what])
        return m.norm(total), changed

    return body


def keep(what):
    def body(m, x, r):
        h = m.fc(x)
        total = h + r
        return m.norm(total), what(h, total)

    return body


WHOLE = {
    "linear": plain,
    "residual first": lambda m, x, r: m.norm(x + m.fc(x)),
    "no bias": lambda m, x, r: m.norm(torch.add(m.bare_fc(x), r)),
    "matmul": lambda m, x, r: m.norm(x @ m.w + m.b + r),
    "bias first": lambda m, x, r: m.norm(r + (m.b + x @ m.w)),
    "matmul alone": lambda m, x, r: m.norm(x @ m.w + r),
    "addmm": lambda m, x, r: m.norm(torch.addmm(m.b, x.view(6, 6), m.w).view(2, 3, 6) + r),
    "relu": lambda m, x, r: m.norm(F.relu(m.fc(x), inplace=True) + r),
    "+=": add_into_the_fc_result,
    "a weight as the addend": lambda m, x, r: m.norm(m.table + m.fc(x)),
    "no affine": lambda m, x, r: F.layer_norm(m.fc(x) + r, [6], eps=0.5),
    "no shift": lambda m, x, r: F.layer_norm(m.fc(x) + r, [6], m.b),
    "no scale": lambda m, x, r: F.layer_norm(m.fc(x) + r, [6], None, m.b),
    "eval dropout": lambda m, x, r: m.norm(m.drop(m.drop(m.fc(x)) + r)),
    "dropout of 0": lambda m, x, r: m.norm(F.dropout(m.fc(x), 0.0, inplace=True) + r),
    "no-op casts": lambda m, x, r: m.norm((m.fc(x).float().type_as(x) + r).to(x.device).clone()),
}
AMONG_OTHER_OPS = {
    "both operands are an fc": lambda m, x, r: m.norm(m.fc(x) + m.bare_fc(r)),
    "only the second fc is free": lambda m, x, r: m.norm((h := m.fc(x)) + m.bare_fc(h)),
    "+= into a temporary": add_into_a_temporary,
    "an unrelated write": change("other"),
    "a write before the add": lambda m, x, r: m.norm(m.fc(x) + (r * 2).sigmoid_()),
    "a transposed addend": lambda m, x, r: m.norm(r.reshape(3, 2, 6).transpose(0, 1) + m.fc(x)),
    "a wider addend": lambda m, x, r: F.layer_norm(m.fc(x) + r.double(), [6]).float(),
    "an integer addend": lambda m, x, r: m.norm(m.fc(x) + r.long()),
    "rows folded in two": lambda m, x, r: F.layer_norm(
        m.fc(x).view(6, 2, 3) + r.view(6, 2, 3), [2, 3]
    ),
    "autocast": autocast(plain),
    "autocast of two fcs": autocast(lambda m, x, r: m.norm(m.fc(x) + m.bare_fc(r))),
    "a region that writes nothing": lambda m, x, r: m.norm(
        m.fc(x) + autocast(torch.mm)(m.w, m.w)[0] * r
    ),
}
REFUSED = {
    "no norm": (lambda m, x, r: m.fc(x) + r, "no layer norm"),
    "no add": (lambda m, x, r: m.norm(m.fc(x)), "aten.linear, not an add"),
    "no fc": (lambda m, x, r: m.norm(x + r), "the input x and the input r"),
    "gelu": (lambda m, x, r: m.norm(F.gelu(m.fc(x)) + r), "aten.gelu"),
    "alpha": (lambda m, x, r: m.norm(torch.add(r, m.fc(x), alpha=2)), "alpha"),
    "scaled bias": (lambda m, x, r: m.norm(torch.add(x @ m.w, m.b, alpha=2) + r), "neither"),
    "scaled addmm": (lambda m, x, r: m.norm(torch.addmm(m.b, x[0], m.w, beta=2) + r[0]), "addmm"),
    "a matrix as the bias": (lambda m, x, r: m.norm(x @ m.w + m.table + r), "neither"),
    "a column as the bias": (lambda m, x, r: m.norm(m.w @ m.w + m.b[:, None] + m.w), "neither"),
    "batched weights": (lambda m, x, r: m.norm(x @ m.w.expand(2, 6, 6) + r), "aten.matmul"),
    "transposed result": (lambda m, x, r: m.norm(m.fc(m.w).t() + m.w), "aten.t"),
    "a number": (lambda m, x, r: m.norm(m.fc(x) + 1), "a number"),
    "broadcast addend": (lambda m, x, r: m.norm(m.fc(x) + r[0]), "[3, 6] is not"),
    "broadcast fc": (lambda m, x, r: m.norm(m.fc(x[0]) + r), "[2, 3, 6] is not"),
    "wide norm": (lambda m, x, r: F.layer_norm(m.fc(x) + r, [3, 6]), "width 18"),
    "fc as output": (keep(lambda h, total: h), "fc result is also read by the graph's output"),
    "sum as output": (keep(lambda h, total: total), "sum is also read by the graph's output"),
    "other statistics": (
        keep(lambda h, total: torch.var_mean(total, -1)),
        "sum is also read by aten.var_mean",
    ),
    "pre-norm": (lambda m, x, r: m.fc(m.norm(h := m.fc(x) + r)) + h, "also read by aten.add"),
    "doubled": (lambda m, x, r: m.norm((h := m.fc(x)) + h), "also the addend"),
    "fc as the scale": (
        lambda m, x, r: F.layer_norm((h := m.fc(x[0, 0])) + m.b, [6], h),
        "also a bias, scale or shift",
    ),
    "live dropout": (lambda m, x, r: m.norm(F.dropout(m.fc(x)) + r), "training mode"),
    "a real cast": (lambda m, x, r: m.norm(m.fc(x).half() + r), "cast from torch.float32"),
    "+= into an input": (lambda m, x, r: m.norm(r.add_(m.fc(x))), "to an input"),
    "+= through dropout": (lambda m, x, r: m.norm(m.drop(r).add_(m.fc(x))), "to an input"),
    "+= into a view": (add_into_a_view_of_a_live_tensor, "reads later"),
    "+= under a view": (add_into_a_tensor_with_a_live_view, "reads later"),
    "+= read again": (add_into_a_tensor_that_is_read_again, "also read by aten.mul"),
    "x changes": (change("x"), "aten.mul_ may change"),
    "x changes through a view": (change("x", lambda t: t[0].zero_()), "aten.zero_ may change"),
    "x changes in a region": (change("x", autocast(lambda t: t.neg_() + 1)), "may change"),
    "x is an out=": (change("x", lambda t: torch.neg(t + 1, out=t)), "may change"),
    "the addend changes": (change("addend"), "aten.mul_ may change"),
    "an input that may be x changes": (change("input"), "may change"),
    "a narrowing +=": (autocast(add_into_the_fc_result), "narrows the sum"),
    "a widening bias": (autocast(WHOLE["matmul"]), "bias widens"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_whole_block_becomes_one_op(name):
    fusion = fused_with_the_same_results(WHOLE[name])
    assert (fusion.ops, fusion.reason) == ([FUSED], "")


@pytest.mark.parametrize("name", AMONG_OTHER_OPS)
def test_fuses_among_other_ops(name):
    fusion = fused_with_the_same_results(AMONG_OTHER_OPS[name])
    assert (fusion.count, fusion.reason) == (1, "")
    assert fusion.ops.count(FUSED) == 1
    assert "aten.layer_norm" not in fusion.ops


@pytest.mark.parametrize("name", REFUSED)
def test_leaves_the_graph_alone_and_says_why(name):
    body, reason = REFUSED[name]
    fusion = fused_with_the_same_results(body)
    assert fusion.count == 0
    assert reason in fusion.reason


def test_sites_are_named_and_judged_one_by_one():
    fusion = fused_with_the_same_results(
        lambda m, x, r: m.norm(m.norm(plain(m, x, plain(m, x, r))))
    )
    assert [site.fused for site in fusion.sites] == [True, True, False, False]
    assert fusion.ops == [FUSED, FUSED, "aten.layer_norm", "aten.layer_norm"]
    assert [site.name for site in fusion.sites] == ["norm"] * 4
    assert fusion.reason.startswith("norm: its input is")


def test_fuses_inside_a_no_grad_block():
    program = torch.export.export(Block(torch.no_grad()(plain)), inputs())
    fusion = fuse(program)
    assert fusion.ops == [FUSED]
    assert fuse(program).count == 1, "the first pass changed the program's own subgraph"
    torch.testing.assert_close(outcome(fusion.module), outcome(Block(plain)))


@pytest.mark.parametrize("name", ["linear", "rows folded in two"])
def test_with_gradients_on_the_result_is_usable_but_backward_is_refused(name):
    model = Block(lambda *args: (WHOLE | AMONG_OTHER_OPS)[name](*args).relu_())
    y = fuse(torch.export.export(model, inputs())).module(*inputs())
    torch.testing.assert_close(y, model(*inputs()))
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


def test_autocast_around_the_export_is_not_baked_in():
    with torch.autocast("cpu", torch.bfloat16):
        program = torch.export.export(Block(plain), inputs())
    assert "inside forward()" in fuse(program).reason


def test_a_decomposed_graph_and_a_module_get_the_remedy():
    program = torch.export.export(Block(plain), inputs())
    assert "before run_decompositions" in fuse(program.run_decompositions()).reason
    with pytest.raises(ValueError, match=r"^program .*torch\.export"):
        fuse(Block(plain))


def with_stats(m, x, r):
    return ops.fc_add_layer_norm(
        x, m.w, m.b, r, m.b, m.fc.bias, in_num_col_dims=2, activation="relu", return_stats=True
    )


@pytest.mark.parametrize("body", [plain, with_stats])
def test_one_fused_graph_serves_every_batch_and_length(body):
    axes = {0: Dim("batch"), 1: Dim("length")}
    fusion = fuse(torch.export.export(Block(body), inputs(), dynamic_shapes=[axes, axes]))
    assert fusion.ops == [FUSED]
    for rows in [(2, 3), (1, 1), (7, 4)]:
        torch.testing.assert_close(outcome(fusion.module, *rows), outcome(Block(body), *rows))


@torch.no_grad()
def test_a_norm_that_autocast_widens_keeps_16_bit_statistics():
    model = Block(autocast(lambda m, x, r: with_stats(m, x, r.bfloat16())))
    program = torch.export.export(model, inputs())
    # Record the norm as CUDA's autocast does; the CPU's leaves it in 16 bits.
    (region,) = program.graph_module.children()
    (norm,) = region.graph.find_nodes(op="call_function", target=torch.ops.aten.layer_norm.default)
    norm.meta["val"] = norm.meta["val"].float()
    y, *statistics = fuse(program).module(*inputs())
    expected_y, *expected_statistics = model(*inputs())
    torch.testing.assert_close(y, expected_y.float(), rtol=2**-6, atol=2**-6)
    torch.testing.assert_close(statistics, expected_statistics)


def test_a_symbolic_width_that_only_happens_to_match_is_not_fused():
    model = Block(lambda m, x, r: F.layer_norm(m.fc(x) + r, r.shape[1:]))
    axes = {1: Dim("length")}
    fusion = fuse(torch.export.export(model, inputs(), dynamic_shapes=[axes, axes]))
    assert "normalised width" in fusion.reason


@pytest.mark.parametrize("return_stats", [False, True])
@each_case("fc_add_layer_norm")
def test_fuses_exactly_where_paddle_does(case, return_stats):
    class Model(nn.Module):
        def forward(self, *tensors):
            return ops.fc_add_layer_norm(*tensors, **options, return_stats=return_stats)

    tensors, options = case.fc_arguments(torch.float64)
    fusion = fuse(torch.export.export(Model(), tuple(tensors)))
    assert (fusion.ops == [FUSED]) == bool(fusion.count) == case.facts["paddle_pass_fuses"]
    results = fusion.module(*tensors) if return_stats else [fusion.module(*tensors)]
    case.check(torch.float64, **dict(zip(["y", "mean", "variance"], results, strict=False)))


@pytest.mark.parametrize(("norm_first", "count"), [(False, 2), (True, 0)])
def test_torchs_own_transformer_layer(norm_first, count):
    layer = nn.TransformerEncoderLayer(6, 2, 8, norm_first=norm_first).eval()
    x = inputs()[0]
    fusion = fuse(torch.export.export(layer, (x,)))
    assert (fusion.count, len(fusion.sites)) == (count, 2)
    torch.testing.assert_close(fusion.module(x), layer(x))


@pytest.mark.slow
@torch.no_grad()
def test_fuses_all_twelve_sites_of_minilm():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    torch.manual_seed(0)
    example, other = torch.randint(1000, 20000, (2, 7)), torch.randint(1000, 20000, (5, 19))
    program = torch.export.export(model, (example,), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    fusion = fuse(program)
    assert fusion.ops.count(FUSED) == 12
    assert [site.name for site in fusion.sites if not site.fused] == ["embeddings.LayerNorm"]
    for ids in (example, other):
        torch.testing.assert_close(dict(fusion.module(ids)), dict(model(ids)), rtol=1e-5, atol=1e-5)
