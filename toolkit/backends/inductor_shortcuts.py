"""Work that Inductor repeats in every process, even when its cache has all that is needed."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def shortcuts(folder: Path) -> Iterator[None]:
    """A torch that lacks one of these hooks takes the long way."""
    from torch._inductor import codecache
    from torch._inductor.codegen.common import KernelTemplate

    with contextlib.ExitStack() as stack:
        if parse := getattr(KernelTemplate, "_template_from_string", None):
            lazy = staticmethod(functools.partial(_LazyTemplate, parse))
            stack.enter_context(mock.patch.object(KernelTemplate, "_template_from_string", lazy))
        if find := getattr(codecache, "_precompile_header", None):
            noted = functools.partial(_noted_header, find, folder)
            stack.enter_context(mock.patch.object(codecache, "_precompile_header", noted))
        yield


class _LazyTemplate:
    """Importing Inductor parses some twenty kernel templates, of which a compile needs few."""

    def __init__(self, parse: Callable[[str], Any], source: str) -> None:
        self._parse, self._source = parse, source

    @functools.cached_property
    def _template(self) -> Any:
        return self._parse(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._template, name)


def _noted_header(find: Callable[..., str], folder: Path, *args: Any, **kwargs: Any) -> str:
    """Inductor runs the C++ preprocessor over torch's headers only to learn this file's name."""
    from torch._inductor.cpp_builder import get_compiler_version_info, get_cpp_compiler

    versions = torch.__version__, torch.version.git_version
    facts = args, versions, get_compiler_version_info(get_cpp_compiler())
    note = folder / "opgauge" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.header"
    with contextlib.suppress(OSError, ValueError):
        header = note.read_text()
        if all(Path(path).is_file() for path in (header, f"{header}.gch")):
            return header
    header = find(*args, **kwargs)
    with contextlib.suppress(OSError):
        note.parent.mkdir(exist_ok=True)
        note.write_text(header)
    return header
