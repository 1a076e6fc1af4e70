import pytest
import torch

import toolkit as tk
from toolkit.cases.catalog import FAMILIES
from toolkit.cases.distributions import DISTRIBUTIONS
from toolkit.cases.targets import resolve, stressed


def test_the_core_convolutions_have_the_documented_outputs():
    shapes = {case.name: tuple(case.model(*case.args).shape) for case in resolve("conv3d")}
    assert list(shapes.values())[:6] == [
        (1, 6, 3, 29, 29),
        (1, 6, 1, 27, 27),
        (1, 6, 6, 32, 32),
        (1, 6, 5, 33, 33),
        (1, 6, 6, 16, 16),
        (1, 6, 16, 16, 4),
    ]


def test_quick_has_every_family_and_no_weight_is_one_or_zero():
    cases = resolve("quick")
    assert [case.name.split("/")[0] for case in cases] == list(FAMILIES)
    for case in cases:
        assert all(weight.std() > 0 for weight in case.model.parameters())


def test_lists_are_axes_and_tuples_are_values():
    cases = tk.grid("instance_norm", shape=[(2, 3, 4), (2, 3, 4, 5)], affine=[True, False])
    assert [(case.args[0].dim(), case.model.scale is None) for case in cases] == [
        (3, False),
        (3, True),
        (4, False),
        (4, True),
    ]
    assert len({case.name for case in cases}) == 4


def test_a_seed_repeats_a_case_without_touching_the_callers_generator():
    state = torch.get_rng_state()
    first, again, other = (case.args[0] for case in tk.grid("conv3d", seed=[1, 1, 2]))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_parameters_can_follow_a_family_name():
    (case,) = resolve("conv3d:shape=1x2x8x8x8:kernel=3:stride=1,2,2:padding=valid")
    assert case.model(*case.args).shape == (1, 6, 6, 3, 3)


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        ("conv3", "did you mean 'conv3d'"),
        ("quik", "did you mean 'quick'"),
        ("conv3d/sane", "did you mean 'conv3d/same'"),
        ("conv3d:strid=2", "did you mean 'stride'"),
        ("conv3d:stride=0", "stride must be"),
        ("conv3d:padding=FULL", "padding must be"),
        ("conv3d:groups=2", "groups must divide"),
        ("conv3d:kernel=9:padding=VALID", "too small"),
        ("conv3d:stride", "name:key=value"),
        ("conv3d:max_shape=1x3x2x32x32", "min <= opt <= max"),
        ("instance_norm:shape=4", "shape must be"),
        ("instance_norm:epsilon=-1", "epsilon"),
        ("instance_norm:affine=maybe", "affine must be true or false"),
        ("instance_norm:distribution=gauss", "Unknown distribution"),
        ("fc_add_layer_norm:activation=gelu", "activation"),
        ("fc_add_layer_norm:in_num_col_dims=2", "in_num_col_dims"),
        ("conv_norm_pool:shape=1x3x6x6", "shape must be"),
        ("softmax_linear:layer=3", "layer must be"),
        (torch.nn.ReLU(), r"Case\(model"),
    ],
)
def test_a_wrong_target_is_named_in_one_line(target, complaint):
    with pytest.raises(tk.UsageError, match=complaint) as raised:
        resolve(target)
    assert "\n" not in str(raised.value)


def test_stress_redraws_data_and_keeps_indices_and_masks():
    x, index, mask = torch.randn(64, 8), torch.arange(8), (torch.arange(8) > 2).float()
    variants = stressed(tk.Case(lambda x, index, mask: x[index] * mask, (x, index, mask)))
    drawn = {case._origin.distribution: case.args for case in variants}
    assert list(drawn) == ["given", *DISTRIBUTIONS]
    assert all(args[1] is index and args[2] is mask for args in drawn.values())
    assert drawn["small-variance"][0].std() < 0.01 < 50 < drawn["large-magnitude"][0].std()
    assert drawn["large-mean"][0].mean() > 30


@pytest.mark.filterwarnings("ignore")
def test_every_family_can_be_traced_by_a_torchscript_plug_in():
    for case in resolve(["quick", "conv3d/dynamic"]):
        with torch.no_grad():
            traced = torch.jit.trace(case.model, case.args)
            torch.testing.assert_close(traced(*case.args), case.model(*case.args))
