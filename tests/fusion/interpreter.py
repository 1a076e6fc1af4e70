"""Run the kernel in Triton's interpreter: `python -m tests.fusion.interpreter CALLS RESULTS`.

Triton reads TRITON_INTERPRET when it is imported, so this needs a process of its own.
"""

import os
import sys

import torch


def mend_bfloat16():
    """The interpreter multiplies bfloat16 as the integers that hold it, and narrows by cutting."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widening_dot(self, a, b, *rest):
        a, b = (cast(self, t, tl.float32) if t.dtype.is_bf16() else t for t in (a, b))
        return dot(self, a, b, *rest)

    def rounding_cast(self, source, dtype):
        if not dtype.scalar.is_bf16():
            return cast(self, source, dtype)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), dtype.scalar)

    InterpreterBuilder.create_dot = widening_dot
    InterpreterBuilder.cast_impl = rounding_cast


def mend_loop_bounds():
    """Before Triton 3.7 a loop bound is `int()` of a 1-D array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    mend_bfloat16()
    mend_loop_bounds()
    from toolkit.fusion.launch import launch

    calls = torch.load(sys.argv[1])
    torch.save({name: launch(*arguments) for name, arguments in calls.items()}, sys.argv[2])
