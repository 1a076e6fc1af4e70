import math
from collections import Counter

import pytest

from tests.analysis.rows import ROOT, python
from toolkit.cases.case import content_hash
from toolkit.cases.catalog import FAMILIES
from toolkit.cases.distributions import DISTRIBUTIONS
from toolkit.cases.targets import resolve
from toolkit.diagnose.scanning.examples import ExampleGenerator


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_examples_are_different_legal_and_named_by_their_target(family):
    examples = ExampleGenerator(family, 300, seed=1).examples()
    cases = [example.case() for example in examples]
    assert len({content_hash(case) for case in cases}) == 300
    assert {case._origin.distribution for case in cases} == set(DISTRIBUTIONS)
    for case in cases[:60]:
        assert content_hash(*resolve(case.name, seed=1)) == content_hash(case), case.name


@pytest.mark.slow
def test_about_three_quarters_of_the_fc_examples_are_fusable():
    fusable, seen = 0, Counter()
    for example in ExampleGenerator("fc_add_layer_norm", 300, seed=0).examples():
        params = dict(example.params)
        shape, n = params["shape"], params["n"]
        result = (*shape[: params.get("in_num_col_dims", 1)], n if type(n) is int else n[1])
        width = math.prod(result[params.get("begin_norm_axis", -1) :])
        fusable += "addend_shape" not in params and width == result[-1]
        seen.update([("rank", len(shape)), type(n), ("axis", params.get("axis")), *set(shape)])
    assert 0.68 <= fusable / 300 <= 0.82
    assert len(seen) == 4 + 2 + 2 + 8 and min(seen.values()) >= 15


@pytest.mark.slow
def test_a_seed_repeats_in_another_program_which_is_left_without_litter(tmp_path):
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import toolkit.cases.families.conv3d\n"
        "assert 'hypothesis' not in sys.modules\n"
        "from toolkit.diagnose.scanning.examples import ExampleGenerator\n"
        "print(ExampleGenerator('conv3d', 30, 7).examples())"
    )
    done = python("-c", code, cwd=tmp_path)
    assert done.stdout == f"{ExampleGenerator('conv3d', 30, 7).examples()}\n", done.stderr
    assert list(tmp_path.iterdir()) == []
    others = {example.params for example in ExampleGenerator("conv3d", 30, 8).examples()}
    assert sum(f"{params}" in done.stdout for params in others) <= 3


def test_an_exception_while_shrinking_is_raised_and_ends_the_trials():
    draws, calls = ExampleGenerator("conv_norm_pool", 5, seed=0), []

    def full_disk(example):
        calls.append(example)
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        draws.shrink(draws.examples()[0], full_disk)
    assert len(calls) == 1
