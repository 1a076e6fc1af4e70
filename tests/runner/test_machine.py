import pytest

import toolkit as tk
from toolkit.runner import machine

# Trials on a device that is not there get their rows without any work.
NOWHERE = {"device": "cuda:63", "progress": False}


def test_resume_reuses_only_the_rows_of_its_own_host(tmp_path, monkeypatch):
    store = tmp_path / "runs.db"
    for host in ("alpha", "alpha", "beta"):
        monkeypatch.setenv("OPGAUGE_HOST", host)
        tk.sweep("instance_norm/1d", "eager", "fp32", store=store, resume=True, **NOWHERE)
    assert list(tk.load(store)["host"]) == ["alpha", "beta"]


@pytest.mark.parametrize(
    ("names", "same"), [(("0123456789ab", "ba9876543210"), True), (("alpha", "beta"), False)]
)
def test_containers_on_one_kernel_are_one_host(tmp_path, monkeypatch, names, same):
    monkeypatch.delenv("OPGAUGE_HOST", raising=False)
    monkeypatch.setattr(machine, "_BOOT_ID", boot := tmp_path / "boot_id")
    found = []
    for name, kernel in (*zip(names, "aa", strict=True), (names[0], "b")):
        monkeypatch.setattr(machine.socket, "gethostname", lambda name=name: name)
        boot.write_text(kernel)
        found.append(machine.host_name())
    assert (found[0] == found[1], found[0] == found[2]) == (same, not same)
