"""A strict stand-in for TensorRT's runtime, behind the real parser and builder.

It knows tensors only as addresses, computes with ONNX's reference evaluator, and enforces what
NVIDIA's documentation demands. It fails as the real one does: it logs, and returns None or False.
"""

import ctypes
import json
import math
import types
import weakref

import numpy as np
import onnx
import tensorrt_rtx as real
from onnx.reference import ReferenceEvaluator

from tests.backends.fake_cuda import FakeCuda, Stream
from toolkit.backends.tensorrt.library import shared_logger

_REAL_LOGGER = shared_logger(real)
ALIGNMENT = 64  # The real one is 256, but torch's CPU allocator gives no more than this.
_TYPES = {
    onnx.TensorProto.FLOAT: real.DataType.FLOAT,
    onnx.TensorProto.FLOAT16: real.DataType.HALF,
    onnx.TensorProto.BFLOAT16: real.DataType.BF16,
    onnx.TensorProto.INT32: real.DataType.INT32,
    onnx.TensorProto.INT64: real.DataType.INT64,
    onnx.TensorProto.BOOL: real.DataType.BOOL,
}


class World:
    """The state of one made-up machine, and the module that it would import."""

    def __init__(self, cuda, name, version):
        self.cuda, self.plans, self.failing, self.violations = cuda, {}, {}, []
        self.host_tensors, self.drops_unused, self.diagnostics = set(), False, 0
        self.contexts, self.configs, self.logger = weakref.WeakSet(), [], None
        self.rtx, self.major = name == "tensorrt_rtx", int(version.split(".")[0])
        self.module = module = types.ModuleType(name)
        vars(module).update({key: value for key, value in vars(real).items() if key[0] != "_"})
        module.__version__ = version
        module.Runtime = lambda logger: Runtime(self, logger)
        module.Builder = lambda logger: _Builder(self, logger)
        module.OnnxParser = self._parser
        module.init_libnvinfer_plugins = lambda logger, namespace: True
        module.ILogger = _Logger
        if not self.rtx:
            del module.ComputeCapability, module.EngineInvalidityDiagnostics
            del module.DynamicShapesKernelSpecializationStrategy

    def refuse(self, message):
        self.logger.log(real.ILogger.Severity.ERROR, message)
        return False

    def fails(self, call):
        return call in self.failing and not self.refuse(self.failing[call])

    def _parser(self, network, logger):
        parser, world = real.OnnxParser(network, _REAL_LOGGER), self

        class Parser:
            def __getattr__(self, name):
                return getattr(parser, name)

            def parse_from_file(self, path):
                world.model = onnx.load(path)
                return parser.parse_from_file(path)

        return Parser()


class _Logger:
    """The real builder keeps a process's first logger for good, so it must not get a test's."""

    Severity = real.ILogger.Severity


class _Builder:
    """The real one, noting what each plan was built from."""

    def __init__(self, world, logger):
        self._world, world.logger = world, logger
        if world.fails("Builder"):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._real, self._profile = real.Builder(_REAL_LOGGER), None

    def __getattr__(self, name):
        return getattr(self._real, name)

    def create_optimization_profile(self):
        self._profile = self._real.create_optimization_profile()
        return self._profile

    def build_serialized_network(self, network, config):
        world = self._world
        if world.fails("build_serialized_network"):
            return None
        world.tf32 = config.get_flag(real.BuilderFlag.TF32)
        plan = self._real.build_serialized_network(network, config)
        assert plan is not None, _REAL_LOGGER.errors
        ranges = {
            port.name: [tuple(shape) for shape in self._profile.get_shape(port.name)]
            for port in map(network.get_input, range(network.num_inputs))
            if -1 in tuple(port.shape)
        }
        world.plans[bytes(plan)] = world.model, ranges
        return plan


class Runtime:
    def __init__(self, world, logger):
        self._world, world.logger = world, logger

    def deserialize_cuda_engine(self, serialized_engine):
        world = self._world
        if world.fails("deserialize_cuda_engine"):
            return None
        if (plan := bytes(serialized_engine)) not in world.plans:
            return world.refuse("Serialization assertion failed: magic tag does not match") or None
        return ICudaEngine(world, self, *world.plans[plan])

    def get_engine_validity(self, buffer):
        assert self._world.rtx, "only tensorrt-rtx has this"
        return real.EngineValidity.INVALID, self._world.diagnostics


class ICudaEngine:
    def __init__(self, world, runtime, model, ranges):
        self._world, self._model, self._ranges = world, model, ranges
        self._runtime = weakref.ref(runtime)
        used = {name for node in model.graph.node for name in node.input}
        self._inputs = [
            p.name for p in model.graph.input if p.name in used or not world.drops_unused
        ]
        self._outputs = [port.name for port in model.graph.output]
        self._ports = {
            p.name: p.type.tensor_type for p in (*model.graph.input, *model.graph.output)
        }

    def __del__(self):
        if self._runtime() is None:
            self._world.violations.append("the runtime was destroyed before its engine")

    @property
    def num_io_tensors(self):
        return len(self._inputs + self._outputs)

    def get_tensor_name(self, index):
        return (self._inputs + self._outputs)[::-1][index]  # No order is promised.

    def get_tensor_dtype(self, name):
        return _TYPES[self._ports[name].elem_type]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        places = real.TensorLocation
        return places.HOST if name in self._world.host_tensors else places.DEVICE

    def create_runtime_config(self):
        assert self._world.rtx, "TensorRT 10.0 does not have this"
        return None if self._world.fails("create_runtime_config") else IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        if self._world.fails("create_execution_context"):
            return None
        self._world.configs.append(runtime_config)
        return IExecutionContext(self._world, self)

    def create_engine_inspector(self):
        return None if self._world.fails("create_engine_inspector") else EngineInspector(self)


class IRuntimeConfig:
    __slots__ = ("dynamic_shapes_kernel_specialization_strategy",)


class IExecutionContext:
    __slots__ = (
        "__weakref__",
        "_addresses",
        "_allocators",
        "_engine",
        "_pending",
        "_shapes",
        "_world",
        "nvtx_verbosity",
    )

    def __init__(self, world, engine):
        self._world, self._engine = world, weakref.ref(engine)
        self._shapes, self._addresses, self._allocators, self._pending = {}, {}, {}, []
        world.contexts.add(self)

    def __del__(self):
        if self._engine() is None or self._pending:
            self._world.violations.append("a context outlived its engine, or died while running")

    def set_input_shape(self, name, shape):
        if not isinstance(shape, tuple | list | real.Dims):
            raise TypeError("set_input_shape(): incompatible function arguments")
        engine, world = self._engine(), self._world
        if world.fails("set_input_shape"):
            return False
        if name not in engine._inputs:
            return world.refuse(f"Given invalid tensor name: {name}")
        fixed = [size.dim_value for size in engine._ports[name].shape.dim]
        low, _, high = engine._ranges.get(name, [fixed] * 3)
        if len(shape) != len(low) or not all(map(lambda a, n, b: a <= n <= b, low, shape, high)):
            return world.refuse(f"Set dimension {shape} for {name} does not satisfy any profile")
        self._shapes[name] = tuple(shape)
        return True

    def infer_shapes(self):
        if missing := [name for name in self._engine()._ranges if name not in self._shapes]:
            return missing
        try:
            self._evaluate(np.zeros)
        except Exception as error:
            self._world.refuse(f"Shape mismatch: {error}")
            raise RuntimeError("Error in inferShapes") from None
        return []

    def get_tensor_shape(self, name):
        """-1 where it depends on the values."""
        zeros, ones = (self._evaluate(fill)[name].shape for fill in (np.zeros, np.ones))
        return real.Dims([a if a == b else -1 for a, b in zip(zeros, ones, strict=True)])

    def set_tensor_address(self, name, memory):
        engine, world = self._engine(), self._world
        if world.fails("set_tensor_address"):
            return False
        if name not in engine._inputs + engine._outputs:
            return world.refuse(f"Given invalid tensor name: {name}")
        if memory % ALIGNMENT:
            return world.refuse(f"The address of {name} is misaligned")
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, real.IOutputAllocator)
        self._allocators[name] = weakref.ref(output_allocator)
        return True

    def execute_async_v3(self, stream_handle):
        engine, world, stream = self._engine(), self._world, Stream.by_handle[stream_handle]
        if world.fails("execute_async_v3"):
            return False
        if stream is FakeCuda.default_stream:
            world.violations.append("the default stream makes TensorRT synchronise the device")
        if world.cuda.current not in (stream, stream.waited_for):
            world.violations.append("the engine may start before its inputs are written")
        stream.waited_for = None
        for name in engine._inputs + engine._outputs:
            if not self._addresses.get(name) and name not in self._allocators:
                return world.refuse(f"Address is not set for tensor {name}")
        if self.infer_shapes():
            return world.refuse("Not all shapes are specified")
        addresses, shapes, pending = dict(self._addresses), self._input_shapes(), self._pending
        allocators = {name: allocator() for name, allocator in self._allocators.items()}

        def work():
            feed = {name: _read(addresses[name], *shapes[name]) for name in engine._inputs}
            for name, value in _run(engine, feed).items():
                if allocator := allocators.get(name):  # It asks for more than it comes to use.
                    size = value.nbytes + 512
                    addresses[name] = allocator.reallocate_output_async(
                        name, 0, size, 256, stream_handle
                    )
                    allocator.notify_shape(name, real.Dims(value.shape))
                ctypes.memmove(addresses[name], value.tobytes(), value.nbytes)
            pending.pop()

        pending.append(work)
        stream.queue.append(work)
        if allocators:  # It must wait to learn such a shape.
            stream.synchronize()
        return True

    def _input_shapes(self):
        ports = self._engine()._ports
        return {
            name: (
                self._shapes.get(name, [size.dim_value for size in ports[name].shape.dim]),
                onnx.helper.tensor_dtype_to_np_dtype(ports[name].elem_type),
            )
            for name in self._engine()._inputs
        }

    def _evaluate(self, fill):
        return _run(
            self._engine(), {name: fill(*kind) for name, kind in self._input_shapes().items()}
        )


class EngineInspector:
    __slots__ = ("_engine", "execution_context")

    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        assert format == real.LayerInformationFormat.JSON
        world = self._engine._world
        half = self._engine.get_tensor_dtype("output_0") == real.DataType.HALF
        if world.major == 10:
            result = {"Format/Datatype": f"Row major linear {'FP16' if half else 'FP32'} format"}
        else:
            result = {"Format": "Row major linear", "Datatype": "Half" if half else "Float"}
        layers = [{"Name": n.op_type, "Outputs": [result]} for n in self._engine._model.graph.node]
        return json.dumps(
            {"Layers": layers, "Bindings" if world.major == 10 else "I/O Tensors": []}
        )


CLASSES = (Runtime, ICudaEngine, IRuntimeConfig, IExecutionContext, EngineInspector)


def _read(address, shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)


def _run(engine, feed):
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(engine._model).run(None, feed)
    return {
        name: np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(engine._ports[name].elem_type))
        for name, value in zip(engine._outputs, values, strict=True)
    }
