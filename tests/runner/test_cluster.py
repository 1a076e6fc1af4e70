"""A real Ray cluster of two nodes, all on loopback."""

import ipaddress
import os
import pickle
import socket
import sys
import tempfile
from unittest import mock

import psutil
import pytest

import toolkit as tk
from tests.tuning.models import classifier_case
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import code_behind
from toolkit.runner.cluster import _files
from toolkit.runner.messages import Payload, RunTrial
from toolkit.runner.node import Node, ShippedCase

CASE = """
import torch
from cluster_parts import activation

class Model(torch.nn.Linear):
    def forward(self, x):
        return activation(super().forward(x))

def get_init_inputs():
    return [4, 4]

def get_inputs():
    return [torch.randn(2, 4)]
"""


@pytest.fixture
def cluster(monkeypatch):
    if (psutil.cpu_count(logical=False) or 0) < 2:
        pytest.skip("needs a core for each of two nodes")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback addresses only.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Ray's dashboard process asks the cloud's metadata service, even with usage statistics off.
    monkeypatch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)
    cluster, local = Cluster(enable_token_auth=False), {"node_ip_address": "127.0.0.1"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)  # Short, since it holds sockets.
        try:
            cluster.add_node(include_dashboard=False, **local)
            # Without vector instructions, the second node is another machine in a row's eyes.
            with mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="default", OPGAUGE_HOST="second"):
                cluster.second = cluster.add_node(**local)
            yield cluster
        finally:
            cluster.shutdown()


def workers():
    found = psutil.Process().children(recursive=True)
    return [p for p in found if "toolkit.runner.supervisor" in unless_gone(p.cmdline)]


def unless_gone(listing):
    try:
        return listing()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.slow
@pytest.mark.own_supervisor
def test_every_trial_gets_one_row_though_a_node_is_killed(cluster, sweep, tmp_path):
    (tmp_path / "cluster_parts.py").write_text("def activation(x):\n    return x.tanh()\n")
    (tmp_path / "mine.py").write_text(CASE)
    targets = ["instance_norm", "fc_add_layer_norm", tmp_path / "mine.py"]
    seen, machines = {}, set()

    def kill_the_second_node(row):
        machines.add(row["machine"])
        if not seen and len(machines) == 2:
            seen["workers"] = workers()
            seen["cores"] = {tuple(worker.cpu_affinity()) for worker in seen["workers"]}
            everyone = psutil.Process().children(recursive=True)
            seen["addresses"] = {
                address.ip
                for process in everyone
                for connection in unless_gone(process.net_connections)
                for address in filter(None, (connection.laddr, connection.raddr))
            }
            cluster.remove_node(cluster.second, allow_graceful=False)

    # Resuming waits for both nodes, so that the sweep cannot end before the second joins.
    how = {"ray": cluster.address, "timing_budget": 0.5, "resume": True}
    df = sweep(targets, "eager", "fp32,fp16,bf16", on_row=kill_the_second_node, **how)
    assert df["status"].tolist() == ["ok"] * 39, df["message"].unique()
    assert sorted(tk.load(tmp_path / "runs.db")["trial_key"]) == sorted(set(df["trial_key"]))
    assert df["machine"].nunique() == len(df[["machine", "host"]].drop_duplicates()) == 2
    assert df["host"].nunique() == 2 and "second" in set(df["host"])
    assert len([cores for cores in seen["cores"] if len(cores) == 1]) == 2
    assert seen["addresses"]
    for text in seen["addresses"]:
        address = ipaddress.ip_address(text)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, text
    _, alive = psutil.wait_procs(seen["workers"], timeout=30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    with pytest.raises(tk.UsageError, match="has 4 CPUs"):
        sweep("quick", threads=4, **how)


@pytest.mark.slow
def test_an_address_without_a_cluster_is_refused_at_once(sweep):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(tk.UsageError, match="Cannot join Ray"):
            sweep("quick", ray=f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(tk.UsageError, match="is no Ray address"):
        sweep("quick", ray="local")


@pytest.mark.slow
def test_a_node_without_the_users_files_is_sent_them(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sent_parts").mkdir()
    (tmp_path / "sent_parts/__init__.py").write_text("from .inner import activation\n")
    (tmp_path / "sent_parts/inner.py").write_text("def activation(x):\n    return x.tanh()\n")
    (tmp_path / "mine.py").write_text(CASE.replace("cluster_parts", "sent_parts"))
    frozen = FrozenCase.of(tk.load_case(tmp_path / "mine.py"))
    sources = frozen.snapshot.sources
    case = ShippedCase(pickle.dumps(frozen), sources, _files(code_behind(sources)))
    for file in tmp_path.rglob("*.py"):
        file.unlink()
    node = Node(False, Settings())
    try:
        outcome = node.run(RunTrial(Payload.of(find_backend("eager")), FP32, True, False), case)
    finally:
        node.close()
    assert outcome.row["status"] == "ok", outcome.row["message"]


@pytest.mark.slow
@pytest.mark.own_supervisor
def test_tune_searches_for_layers_on_a_node_and_keeps_to_one_kind_of_machine(cluster, tmp_path):
    only = {"backends": "onnxruntime", "precisions": "int8", "store": tmp_path / "runs.db"}
    tuned = tk.tune(classifier_case(spike=3000.0), 0.1, **only, ray=cluster.address, progress=False)
    assert tuned.met and "2 of 3 layers in int8" in tuned.row["kernels"], tuned
    assert tuned.rows["machine"].nunique() == 1
