"""A stand-in for Triton's CUDA driver: real compiles for a named GPU, and launches that are listed.

It checks a launch against the compiled signature, as the real launcher does, and computes nothing.
"""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

# Processors, and the shared memory of one program.
GPUS = {90: (132, 232448), 80: (108, 166912), 86: (82, 101376)}


class Driver:
    def __init__(self, capability):
        self.capability, self.launched = capability, []
        facts = dict(zip(("multiprocessor_count", "max_shared_mem"), GPUS[capability], strict=True))
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: facts,
            load_binary=lambda *arguments: (object(), object(), 0, 0, 1024),
        )

    def get_current_device(self):
        return self.capability  # Triton keeps a cache of binaries for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, details, enter, leave, *arguments):
            assert 0 < x < 2**31 and y == z == 1
            for kind, argument in zip(source.signature.values(), arguments, strict=True):
                if kind != "constexpr":
                    assert isinstance(argument, torch.Tensor if kind[0] == "*" else int)
            self.launched.append(metadata.name)

        return launch


@contextlib.contextmanager
def pretending(capability):
    from triton.runtime import driver

    stand_in = Driver(capability)
    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
    ):
        yield stand_in


def machine_code(binary):
    """Registers, spilled bytes, and the count of each instruction."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", text)
    return SimpleNamespace(registers=registers, spilled=stack, instructions=Counter(names))
