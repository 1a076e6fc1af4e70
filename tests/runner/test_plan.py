import subprocess
import sys

import torch
from torch import nn

import toolkit as tk
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import Settings
from toolkit.runner.plan import plan_cases, plan_trials

X = torch.ones(2, 4)
KEYS = """
import torch, toolkit as tk
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32
from toolkit.base.settings import Settings
from toolkit.runner.plan import plan_cases, plan_trials

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * len({"a", "b", "c"})

torch.manual_seed(0)
cases = [tk.Case(Net(4, 4), torch.ones(4)), *tk.grid("conv3d")]
factories = [lambda case=case: case for case in cases]
for trial in plan_trials(plan_cases(factories, Settings(), None), [find_backend("eager")], [FP32]):
    print(trial.identity["trial_key"])
"""


def identities(
    cases, backends=("eager",), precisions=("fp32",), mode="forward", steps=5, threads=1
):
    chosen = [find_backend(name) for name in backends], [PRECISIONS[p] for p in precisions]
    factories = [lambda case=case: case for case in cases]
    return [
        trial.identity
        for trial in plan_trials(
            plan_cases(factories, Settings(mode=mode, steps=steps, threads=threads), None), *chosen
        )
    ]


def key(case, **how):
    return identities([case], **how)[0]["trial_key"]


def test_keys_are_the_same_in_another_process_and_folder(tmp_path):
    printed = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "keys.py").write_text(KEYS)
        printed.append(subprocess.check_output([sys.executable, folder / "keys.py"]).split())
    assert printed[0] == printed[1]
    assert len(set(printed[0])) == 2


def test_whatever_changes_the_trial_changes_its_key():
    model = nn.Linear(4, 4)
    case = tk.Case(model, X)
    keys = [
        key(case),
        key(case, backends=["inductor"]),
        key(case, backends=["inductor:mode=max-autotune"]),
        key(case, precisions=["bf16"]),
        key(case, mode="train"),
        key(case, mode="train", steps=6),
        key(case, threads=2),
        key(tk.Case(model, X + 1)),
        key(tk.Case(nn.Linear(4, 4), X)),
        key(tk.Case(lambda x: x + 1, X)),
        key(tk.Case(lambda x: x + 2, X)),
        key(tk.Case(nn.LeakyReLU(0.1), X)),
        key(tk.Case(nn.LeakyReLU(0.2), X)),
    ]
    assert len(set(keys)) == len(keys)
    assert key(tk.Case(model, X, name="renamed")) == keys[0]


def test_a_built_in_case_whose_weights_were_edited_is_another_case():
    (case,) = tk.grid("conv3d")
    before = key(case)
    case.model.weight.data += 1
    assert key(case) != before


def test_repeats_are_dropped_and_namesakes_are_numbered():
    first, second = tk.Case(nn.Linear(4, 4), X), tk.Case(nn.Linear(4, 4), X)
    planned = identities([first, first, second], ["eager", "eager"])
    assert [identity["case"] for identity in planned] == ["Linear", "Linear #2"]
