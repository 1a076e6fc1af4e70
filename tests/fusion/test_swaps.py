"""The pass on instance norms and 3-D convolutions as people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from toolkit import ops
from toolkit.fusion import fuse

CONV, NORM = "opgauge.fused_conv3d", "opgauge.fused_instance_norm"


class Net(nn.Module):
    """A forward that is `body(self, x)`, beside a filter bank, two vectors and perhaps a layer."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.w = nn.Parameter(torch.empty(8, 2, 2, 3, 4))
        self.b, self.scale, self.shift = (nn.Parameter(torch.empty(n)) for n in (8, 4, 4))
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.eval()

    def conv(self, x, **options):
        return F.conv3d(x, self.w, self.b, groups=2, **options)

    def forward(self, x):
        return self.body(x) if isinstance(self.body, nn.Module) else self.body(self, x)


@torch.no_grad()
def fused_with_the_same_results(body, shapes=((2, 4, 5, 6, 7),), axes=None):
    model = Net(body)
    fusion = fuse(torch.export.export(model, (torch.randn(shapes[0]),), dynamic_shapes=[axes]))
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(fusion.module(x.clone()), model(x))
    return fusion


def pad_then_overwrite(m, x):
    padded = F.pad(x, (1, 1))
    x.mul_(2)
    return m.conv(padded)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last_3d)


def with_stats(m, x):
    return ops.instance_norm(x, m.scale, m.shift, return_stats=True)


autocast = torch.autocast("cpu", torch.bfloat16)
SWAPPED = {
    "Conv3d": (nn.Conv3d(4, 6, 3, (1, 2, 3), (0, 1, 2), (2, 1, 1)), [CONV]),
    "depthwise": (nn.Conv3d(4, 8, 3, padding=1, groups=4, bias=False), [CONV]),
    "same": (lambda m, x: m.conv(x, padding="same", dilation=(1, 2, 1)), [CONV]),
    "valid": (lambda m, x: m.conv(x, padding="valid"), [CONV]),
    "SAME": (lambda m, x: ops.conv3d(x, m.w, groups=2, stride=2, padding="SAME"), [CONV]),
    "two pads": (lambda m, x: m.conv(F.pad(F.pad(x, (1, 2)), (0, 1, 2, 0)), padding=1), [CONV]),
    "a crop": (lambda m, x: m.conv(F.pad(x, (-1, 2, 1, -2))), [CONV]),
    "a padded crop": (lambda m, x: m.conv(F.pad(x, (-1, 0)), padding=1), ["aten.pad", CONV]),
    "ones as padding": (lambda m, x: m.conv(F.pad(x, (1, 1), value=1.0)), ["aten.pad", CONV]),
    "reflected": (nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"), ["aten.pad", CONV]),
    "a pad that is read again": (
        lambda m, x: (m.conv(p := F.pad(x, (1, 1))), p),
        ["aten.pad", CONV],
    ),
    "an overwritten source": (pad_then_overwrite, ["aten.pad", "aten.mul_", CONV]),
    "padded channels": (
        lambda m, x: m.conv(F.pad(x[:, :3], (0, 0, 0, 0, 0, 0, 1, 0))),
        ["aten.slice", "aten.pad", CONV],
    ),
    "no batch axis": (
        lambda m, x: m.conv(x[0]),
        ["aten.select", "aten.unsqueeze", CONV, "aten.squeeze"],
    ),
    "channels last": (lambda m, x: m.conv(channels_last(x)), ["aten.contiguous", CONV]),
    "autocast": (autocast(Net.conv), ["aten.to"] * 3 + [CONV]),
    "InstanceNorm3d": (nn.InstanceNorm3d(4, eps=0.1, affine=True), [NORM]),
    "the strict layer": (ops.InstanceNorm3d(4), [NORM]),
    "a bias alone": (lambda m, x: F.instance_norm(x, bias=m.shift), [NORM]),
    "a channels-last norm": (
        lambda m, x: F.instance_norm(channels_last(x)),
        ["aten.contiguous", NORM],
    ),
    "float32 parameters": (
        autocast(lambda m, x: F.instance_norm(x.bfloat16(), weight=m.scale)),
        ["aten.to", NORM],
    ),
    "one spatial element": (
        lambda m, x: ops.instance_norm(x[:, :, :1, 0, 0], m.scale),
        ["aten.slice", "aten.select", "aten.select", NORM, "aten.view", "aten.mul", "aten.to"],
    ),
    "statistics": (with_stats, ["aten.view", NORM, "aten.view", "aten.detach", "aten.detach"]),
}
REFUSED = {
    "transposed convolution": nn.ConvTranspose3d(4, 4, 2),
    "normalises by running statistics": nn.InstanceNorm3d(4, track_running_stats=True),
    "not contiguous": lambda m, x: ops.instance_norm(x[0, 0, :, :, 0].T).T.view(-1),
    "real floats": lambda m, x: F.conv3d(x.cfloat(), m.w.cfloat(), groups=2),
    "no layer norm, instance norm or conv3d": nn.BatchNorm3d(4, track_running_stats=False),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SWAPPED)
def test_swaps_and_keeps_the_result(name):
    body, expected = SWAPPED[name]
    fusion = fused_with_the_same_results(body)
    assert (fusion.ops, fusion.reason) == (expected, "")
    assert [site.kind for site in fusion.sites] == [
        "conv3d" if CONV in expected else "instance norm"
    ]


@pytest.mark.parametrize("reason", REFUSED)
def test_leaves_the_graph_alone_and_says_why(reason):
    fusion = fused_with_the_same_results(REFUSED[reason])
    assert fusion.count == 0
    assert reason in fusion.reason


def test_same_padding_and_statistics_follow_dynamic_sizes():
    def body(m, x):
        return SWAPPED["SAME"][0](m, x), with_stats(m, x)

    shapes = [(2, 4, 5, 6, 7), (3, 4, 8, 9, 4), (1, 4, 7, 4, 10)]
    fusion = fused_with_the_same_results(body, shapes, dict.fromkeys((0, 2, 3, 4), Dim.AUTO))
    assert fusion.count == 2
    assert not {"aten.pad", "aten.repeat"} & set(fusion.ops)


def test_a_dynamic_size_of_one_gives_exactly_the_bias():
    def body(m, x):
        return ops.instance_norm(1000 * x, m.scale, m.shift)

    assert fused_with_the_same_results(body, [(2, 4, 5), (2, 4, 1)], {2: Dim.AUTO}).count == 1


@torch.no_grad()
def test_the_result_keeps_the_layout_that_later_views_were_traced_against():
    model, x = Net(Net.conv), torch.randn(2, 4, 5, 6, 7)
    program = torch.export.export(model, (x,))
    assert fuse(program).module(channels_last(x)).is_contiguous()
    # Record the result as cuDNN lays it out for a channels-last input.
    (conv,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv3d.default)
    conv.meta["val"] = channels_last(conv.meta["val"])
    torch.testing.assert_close(fuse(program).module(x), channels_last(model(x)), check_stride=True)


def test_backward_is_refused():
    x = torch.randn(2, 4, 5, 6, 7)
    y = fuse(torch.export.export(Net(Net.conv), (x,))).module(x)
    with pytest.raises(RuntimeError, match="fused_conv3d is for inference"):
        y.sum().backward()
