"""`opgauge doctor`."""

import os
import platform
import sys
from typing import TYPE_CHECKING

import toolkit
from toolkit.analysis.wording import counted
from toolkit.cli.page import Columns, Page
from toolkit.cli.streams import stdout_to_stderr, write
from toolkit.errors import UsageError
from toolkit.home import cache_directory, default_store
from toolkit.store import load

if TYPE_CHECKING:
    import torch

Entry = tuple[str, str, str]
"""A name, its state, and its version or how to get it."""

_STYLES = {"ready": "", "builds only": "yellow", "missing": "yellow", "broken": "red"}


def doctor() -> None:
    """List the devices and backends, and how to get the missing ones."""
    with stdout_to_stderr():
        sections = _examine()
    page = Page()
    page.line(f"opgauge {toolkit.__version__}, Python {platform.python_version()}")
    columns = Columns([entry for entries in sections.values() for entry in entries])
    for title, entries in sections.items():
        page.line()
        page.line(title, "bold")
        for entry in entries:
            page.row(entry, columns, _STYLES.get(entry[1], ""))
    write(sys.stdout, page.text())


def _examine() -> dict[str, list[Entry]]:
    import torch

    from toolkit.backends.registry import backend_names
    from toolkit.runner import machine

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    sections: dict[str, list[Entry]] = {"Devices": []}
    for name in ["cpu", *(gpus or ["cuda"])]:
        device = machine.find_device(name)
        if problem := machine.device_problem(device):
            sections["Devices"].append((name, "missing", problem))
            continue
        cuda = f", CUDA {torch.version.cuda}" if device.type == "cuda" else ""
        sections["Devices"].append((name, "ready", machine.machine_name(device) + cuda))
        sections[f"Backends on {name}"] = [_backend(n, device) for n in backend_names()]
    return sections | {"Files (OPGAUGE_HOME moves them)": _files()}


def _backend(name: str, device: "torch.device") -> Entry:
    from toolkit.backends.registry import find_backend
    from toolkit.runner import machine

    try:
        probe = machine.probe(find_backend(name), device)
    except UsageError as error:
        return (name, "broken", str(error))
    state = "missing" if probe.problem else "builds only" if probe.builds_only else "ready"
    return (
        name,
        state,
        ". ".join(filter(None, [probe.version, probe.problem or probe.builds_only])),
    )


def _files() -> list[Entry]:
    try:
        store = ("store", counted(len(load()), "row"), str(default_store()))
    except UsageError as error:
        store = ("store", "broken", str(error))
    files = [store, ("caches", "", str(cache_directory()))]
    if moved := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        files.append(("inductor", "", f"{moved} (from TORCHINDUCTOR_CACHE_DIR)"))
    return files
