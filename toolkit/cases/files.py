"""Case files: `Model`, `get_inputs()` and optionally `get_init_inputs()`, as in KernelBench."""

import contextlib
import hashlib
import importlib.util
import os
import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from toolkit.cases.case import Case, Origin, made_from
from toolkit.errors import UsageError, summarise


def load_case(path: str | os.PathLike[str], *, seed: int = 0) -> Case:
    """Read a case file. Its code runs, seeded, and the model comes back in eval mode."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UsageError(f"There is no case file at {file}: check the path.")
    with _running(file, "does not load"):
        source = importlib.util.decode_source(file.read_bytes())
        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        place = hashlib.sha256(bytes(file.resolve())).hexdigest()[:8]
        with seeded(0):  # A worker imports the file again, and must get the same globals.
            module = import_file(f"opgauge_case_{digest}_{place}", file)
    for name, remedy in (("Model", "an nn.Module class"), ("get_inputs", "a function")):
        if not callable(getattr(module, name, None)):
            raise UsageError(f"The case file {file} has no `{name}`: define it as {remedy}.")
    with _running(file, "cannot build its Model and inputs"), seeded(seed):
        init = module.get_init_inputs() if hasattr(module, "get_init_inputs") else ()
        model = module.Model(**init) if isinstance(init, Mapping) else module.Model(*init or ())
        inputs = module.get_inputs()
    if inputs is None:
        raise UsageError(f"get_inputs() in {file} returned None: return a list of the inputs.")
    if isinstance(model, torch.nn.Module):
        model.eval()
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    origin = Origin("file", {"file": file.name, "sha256": digest}, seed=seed)
    return made_from(Case(model, args, kwargs, name=file.stem), origin)


def import_file(name: str, file: Path) -> ModuleType:
    """Import a file under `name`, with its folder on the path for the modules beside it."""
    file = file.resolve()
    module = ModuleType(name)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    sys.modules[name] = module
    try:
        # Not through the import system, whose bytecode cache misses an edit within one second.
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU generators of torch, NumPy and Python, and hand the caller's states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _running(file: Path, failure: str) -> Iterator[None]:
    """Keep the file's prints out of stdout, and turn its exceptions into one sentence."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file.resolve())]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        remedy = f"fix line {line}" if line else "fix the file"
        raise UsageError(
            f"The case file {file} {failure} ({summarise(error)}): {remedy}."
        ) from error
