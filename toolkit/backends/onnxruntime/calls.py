"""Call an ONNX Runtime session on torch's tensors."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.onnx.signature import ELEMENT_TYPES, as_real, input_name
from toolkit.model import trees

_Form = tuple[torch.Size, torch.dtype]


class NumpyCalls:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs = [input_name(index) for index in range(len(session.get_inputs()))]
        self._outputs = [port.name for port in session.get_outputs()]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        feed = {name: t.numpy(force=True) for name, t in zip(self._inputs, tensors, strict=True)}
        return [torch.from_numpy(array) for array in self._session.run(self._outputs, feed)]

    def bind(self, *args: Any, **kwargs: Any) -> Callable[[], object]:
        tensors = _flat(args, kwargs)
        feed = {name: t.numpy(force=True) for name, t in zip(self._inputs, tensors, strict=True)}
        return functools.partial(self._session.run, None, feed)


class BoundCalls:
    """Hand over torch's own buffers, for GPU memory and for bfloat16, which NumPy lacks."""

    def __init__(
        self,
        session: Any,
        device: torch.device,
        sized_by_data: bool,
        names: tuple[list[str], list[str]] | None = None,
    ) -> None:
        """`sized_by_data` says that a result's shape may depend on the inputs' values.

        `names` are those of the inputs and the outputs, if they are not numbered.
        """
        self._session, self._device, self._sized_by_data = session, device, sized_by_data
        self._place, self._on_gpu = (device.type, device.index or 0), device.type == "cuda"
        self._inputs, self._outputs = names or (
            [input_name(index) for index in range(len(session.get_inputs()))],
            [port.name for port in session.get_outputs()],
        )
        self._binding, self._lock = session.io_binding(), threading.Lock()
        self._forms: dict[tuple[torch.Size, ...], list[_Form]] = {}
        """The results of the first call at each set of shapes, so that torch can allocate them."""

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        dense = [tensor.contiguous() for tensor in tensors]
        shapes = tuple([tensor.shape for tensor in dense])
        if (forms := self._forms.get(shapes)) is None:
            results = self._run_and_allocate(dense)
            if not self._sized_by_data and all(result.numel() for result in results):
                self._forms[shapes] = [(result.shape, result.dtype) for result in results]
            return results
        results = self._allocate(forms)
        with self._lock:
            self._attach(self._binding, dense, results)
            self._session.run_with_iobinding(self._binding)
        return results

    def bind(self, *args: Any, **kwargs: Any) -> Callable[[], object]:
        """Bind once, as a program that cares for speed does."""
        dense = [tensor.contiguous() for tensor in _flat(args, kwargs)]
        if (shapes := tuple(tensor.shape for tensor in dense)) not in self._forms:
            self.run(dense)
        if shapes not in self._forms:
            return functools.partial(self.run, dense)
        binding, results = self._session.io_binding(), self._allocate(self._forms[shapes])
        self._attach(binding, dense, results)
        run = self._session.run_with_iobinding

        def call(buffers: Any = (dense, results)) -> object:  # The binding has only addresses.
            self._wait_for_torch()  # Or a timer's events on torch's stream would miss the run.
            run(binding)
            return buffers[1]

        return call

    def _wait_for_torch(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()  # ONNX Runtime has its own.

    def _allocate(self, forms: list[_Form]) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in forms]

    def _run_and_allocate(self, inputs: list[Tensor]) -> list[Tensor]:
        binding = self._session.io_binding()
        self._attach(binding, inputs, [])
        for name in self._outputs:
            binding.bind_output(name, *self._place)
        self._session.run_with_iobinding(binding)
        return [torch.from_dlpack(value) for value in binding.get_outputs()]

    def _attach(self, binding: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Bind even an unchanged address: an input that a CPU node reads is copied now."""
        self._wait_for_torch()
        for name, t in zip(self._inputs, inputs, strict=True):
            binding.bind_input(name, *self._place, ELEMENT_TYPES[t.dtype], t.shape, t.data_ptr())
        for name, t in zip(self._outputs, results, strict=False):
            binding.bind_output(name, *self._place, ELEMENT_TYPES[t.dtype], t.shape, t.data_ptr())


def _flat(args: Any, kwargs: Any) -> list[Tensor]:
    return [*map(as_real, trees.flatten((args, kwargs))[0])]
