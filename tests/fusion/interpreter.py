"""Run every plan in Triton's interpreter: `python -m tests.fusion.interpreter RESULTS NAME...`.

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


def mend_tf32():
    """The interpreter multiplies TF32 in float32. Tensor cores ignore the last 13 bits."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def cutting_dot(self, a, b, total, precision, *rest):
        if precision.name == "TF32":
            a, b = (TensorHandle((t.data.view("i4") & -0x2000).view("f4"), t.dtype) for t in (a, b))
        return dot(self, a, b, total, precision, *rest)

    InterpreterBuilder.create_dot = cutting_dot


def mend_loop_bounds():
    """Before Triton 3.7 a loop bound is `int()` of a 1-D array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    mend_bfloat16()
    mend_tf32()
    mend_loop_bounds()
    import triton.language as tl
    from triton.runtime import interpreter

    # Patch the language once. Triton does it again for each inner call, which is slow.
    interpreter._patch_lang(tl.zeros.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kw: self.rewrite()(*args, **kw)


def on_a_small_gpu(call):
    """Also for a GPU of one processor, on which small calls get the plans of large ones."""
    from toolkit.fusion.kernels.plan import CompiledPlan, Gpu

    plans = [plan for n in (132, 1) for plan in call.planner(call.problem, Gpu(n, 232448))]
    return [CompiledPlan(plan, call.tensors) for plan in {p.name: p for p in plans}.values()]


if __name__ == "__main__":
    start()
    from tests.fusion.calls import CALLS

    torch.save({name: CALLS[name].by_plan(on_a_small_gpu) for name in sys.argv[2:]}, sys.argv[1])
