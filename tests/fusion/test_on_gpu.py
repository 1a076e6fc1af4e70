"""The kernels at sizes that fill a GPU, where races and overflows show, and the backend's rows."""

import pytest
import torch
import torch.nn.functional as F

from toolkit.base.precisions import PRECISIONS

pytestmark = pytest.mark.gpu
FAMILIES = ["conv3d/same", "instance_norm/statistics", "fc_add_layer_norm/tokens-relu"]


def draw(*shape, factor=1.0):
    return torch.randn(shape, dtype=torch.float16, device="cuda").mul_(factor)


def fc(m, n):
    from toolkit.fusion.kernels.fc_plans import prepare

    tensors = draw(m, n), draw(n, n, factor=n**-0.5), draw(n), draw(m, n), draw(n), draw(n)

    def formula(x, weight, bias, addend, scale, shift):
        return F.layer_norm(x @ weight + bias + addend, [n], scale, shift)

    return prepare(*tensors, 1e-5, False, False), tensors, formula, (0, 3)


def norm(*shape):
    from toolkit.fusion.kernels.norm_plans import prepare

    tensors = draw(*shape).add_(draw(*shape[:2], 1, factor=10)), draw(shape[1]), draw(shape[1])

    def formula(x, scale, bias):
        return F.instance_norm(x, weight=scale, bias=bias)

    return prepare(*tensors, 1e-5), tensors, formula, (0,)


def conv(shape, per_group):
    from toolkit.fusion.kernels.conv_plans import prepare

    channels, groups = shape[1], shape[1] // per_group
    tensors = draw(*shape), draw(channels, per_group, 3, 3, 3, factor=0.1), draw(channels)

    def formula(x, weight, bias):
        return F.conv3d(x, weight, bias, padding=1, groups=groups)

    return prepare(*tensors, [1] * 3, [1] * 6, [1] * 3, groups), tensors, formula, (0,)


LARGE = {
    "fc 256": lambda: fc(65536, 256),
    "fc 768": lambda: fc(16384, 768),
    "norm 128^3": lambda: norm(2, 32, 128**3),
    "norm 256^2": lambda: norm(16, 64, 256**2),
    "depthwise": lambda: conv((8, 64, 32, 56, 56), 1),
    "dense": lambda: conv((2, 64, 16, 56, 56), 64),
}
HUGE = {
    "fc": lambda: fc(2**25 + 77, 64),
    "norm": lambda: norm(1100, 2, 2**20),
    "depthwise": lambda: conv((1100, 2, 16, 256, 256), 1),
}


def check_every_plan(call, tensors, formula, batched, part):
    from toolkit.fusion.kernels.choice import usable

    expected = formula(*((t[part] if i in batched else t).double() for i, t in enumerate(tensors)))
    for compiled in usable(call):
        for _ in range(3):
            call.result.fill_(torch.nan)
            compiled(call.tensors)
            error = (call.result[part] - expected).abs().max() / expected.abs().max()
            assert error < 2 * torch.finfo(torch.float16).eps, compiled.plan.name


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.parametrize("name", LARGE)
def test_every_plan_of_a_large_call(name):
    require_memory(8)
    check_every_plan(*LARGE[name](), slice(None))


@pytest.mark.parametrize("name", HUGE)
def test_the_end_of_more_than_two_billion_elements(name):
    require_memory(24)
    check_every_plan(*HUGE[name](), slice(-2, None))


@pytest.mark.parametrize("name", ["fc 768", "norm 256^2"])
def test_every_plan_replays_in_a_cuda_graph(name):
    from toolkit.fusion.kernels.choice import usable

    call, (x, *_), *_ = LARGE[name]()
    for compiled in usable(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            compiled(call.tensors)
        for _ in range(2):
            x.normal_()
            graph.replay()
            replayed = call.result.clone()
            compiled(call.tensors)
            assert torch.equal(replayed, call.result), compiled.plan.name


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", FAMILIES)
def test_the_row_is_ok_and_names_the_triton_kernel(target, precision, trial):
    row = trial(target, "fused", precision, device="cuda:0").row
    assert row["status"] == "ok", row["message"]
    assert f"triton.{target.partition('/')[0]}" in row["kernels"]


@pytest.mark.parametrize("backend", ["fused", "fused:cuda_graphs=true"])
def test_one_graph_serves_dynamic_same_padding(backend, trial):
    row = trial("conv3d/dynamic", backend, "fp16", device="cuda:0").row
    assert row["status"] == "ok", row["message"]
    assert ("cuda_graph_replay" in row["kernels"]) == ("cuda_graphs" in backend)
