"""AOTInductor: the exported graph as a library that holds its weights, frozen."""

import functools
import json
import os
import pickle
import re
import shutil
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import toolkit
from toolkit.backends.cache import cached
from toolkit.backends.contract import Compiled, Evidence, Program, Unsupported
from toolkit.backends.exported import Exported, export, quietly
from toolkit.backends.inductor.cache import clean, clean_once
from toolkit.backends.inductor.freezing import freezing_options
from toolkit.backends.inductor.function import CUDA_GRAPHS, convolutions_at_any_size
from toolkit.backends.saved import Ports, Saved
from toolkit.backends.saved.inductor import built_for, open_package
from toolkit.backends.saving import saved_as
from toolkit.base.errors import UsageError
from toolkit.model import trees

EXPORTER = "torch.export.export"
_FILE, _ASSUMED = "model.pt2", "assumed.pkl"
_TORCH_OPS = ("aten::", "prims::", "mkl::", "mkldnn::", "onednn::", "quantized::", "inductor::")
_CALL = re.compile(
    r"\b(?:call_)?((?:cpp|triton)_\w+?)(?:_\d+)?\(|\baoti_torch_(?:cpu|cuda)_(\w+?)(?:_out)?\("
)


def compile_ahead(program: Program, mode: str) -> Compiled:
    from torch._inductor import list_mode_options

    start = time.perf_counter()
    # The library reads its inputs with the strides that it was traced with, and checks nothing.
    args, kwargs = trees.map_tensors(Tensor.contiguous, (program.args, program.kwargs))
    with convolutions_at_any_size():
        exported = export(replace(program, args=args, kwargs=kwargs))
    if not exported.input_nodes() or not exported.output_nodes():
        raise Unsupported("The model takes or returns no tensor: leave out aot.")
    options = list_mode_options(mode) | freezing_options(program) | {CUDA_GRAPHS: False}
    target = built_for(program.device) | {"tf32": program.precision.tf32}
    key = exported.content_hash(options, target, _toolchain(program.device))
    entry = cached(
        f"aot-{key}",
        functools.partial(_build, exported, options),
        spent=time.perf_counter() - start,
    )
    exported.assume(pickle.loads((entry.folder / _ASSUMED).read_bytes()))
    path, start = entry.folder / _FILE, time.perf_counter()
    run = open_package(path, program.device)
    evidence = Evidence(
        kernels=_kernels(path),
        compile_s=entry.seconds + time.perf_counter() - start,
        cache_hit=entry.hit,
        artifact=path,
        exporter=EXPORTER,
    )

    def bind(*args: Any, **kwargs: Any) -> Callable[[], object]:
        return functools.partial(run, _dense(trees.flatten((args, kwargs))[0]))

    return Compiled(
        exported.structured(lambda tensors: run(_dense(tensors))),
        lambda rerun: evidence,
        exported.covers,
        bind,
        save=functools.partial(_save, exported, path, target),
    )


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [(t.detach() if t.requires_grad else t).contiguous() for t in tensors]


def _toolchain(device: torch.device) -> tuple[Any, ...]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    chosen = [os.environ.get(name) for name in ("CXX", "ATEN_CPU_CAPABILITY")]
    return (
        str(device),
        gpu,
        torch.cpu.get_capabilities().get("cpu_name"),
        chosen,
        toolkit.__version__,
    )


def _save(
    exported: Exported, package: Path, target: dict[str, Any], stem: Path, ports: Ports
) -> Saved:
    if own := [op for op in _dispatched_ops(package) if not op.startswith(_TORCH_OPS)]:
        raise UsageError(
            f"The model calls the custom op {own[0]}, whose code a bundle cannot hold: replace "
            "that op, or deploy the model with tk.inference."
        )
    file = shutil.copyfile(package, stem.with_suffix(".pt2"))
    takes = [node.meta["val"].dtype for node in exported.input_nodes()]
    return saved_as("inductor", file, target, takes, exported)


def _build(exported: Exported, options: dict[str, Any], folder: Path) -> None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    clean_once(scratch := Path(cache_dir()))
    with quietly(), torch.no_grad(), convolutions_at_any_size():
        torch._inductor.aoti_compile_and_package(
            exported.graph, package_path=str(folder / _FILE), inductor_configs=dict(options)
        )
    clean(scratch)
    # Inductor assumes more about sizes than tracing did, and a cached library does not say what.
    (folder / _ASSUMED).write_bytes(pickle.dumps(exported.size_assumptions()))


def _kernels(package: Path) -> Counter[str]:
    """List the calls in the library's own source, which the package holds."""
    found: Counter[str] = Counter()
    with zipfile.ZipFile(package) as files:
        for name in files.namelist():
            if name.endswith("wrapper.cpp"):
                code = files.read(name).decode().partition("::run_impl(")[2]
                calls = _CALL.findall(re.sub(r"//.*", "", code))
                found.update(own or op.replace("mkldnn__", "mkldnn._") for own, op in calls)
    return found + Counter(_dispatched_ops(package))


def _dispatched_ops(package: Path) -> list[str]:
    """The ops that the library looks up by name in the process that loads it."""
    with zipfile.ZipFile(package) as files:
        lists = (files.read(name) for name in files.namelist() if name.endswith("wrapper.json"))
        return [entry["node"]["target"] for text in lists for entry in json.loads(text)["nodes"]]
