"""Microsoft Olive's passes for int8 on a CPU, on an exported model. It needs `olive-ai`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit.backends.cpu import exact_weight_bits

# Outside CI, Olive sends a heartbeat before it reads its own variable.
os.environ |= {"CI": "1", "OLIVE_DISABLE_TELEMETRY": "1"}


def optimise(plain: Path, feeds: list[Any], is_text: bool) -> Iterator[tuple[str, Path]]:
    from olive.data.config import DataComponentConfig, DataConfig
    from olive.data.registry import Registry
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict
    from olive.passes.onnx import peephole_optimizer, quantization, transformer_optimization

    def run(kind: type, model: Any, **config: Any) -> Any:
        step = create_pass_from_dict(kind, config, disable_search=True)
        return step.run(model, str(plain.with_name(f"olive-{kind.__name__}")))

    model = run(peephole_optimizer.OnnxPeepholeOptimizer, ONNXModelHandler(plain))
    weights = {"per_channel": True, "reduce_range": exact_weight_bits() == 7}
    if is_text:
        model = run(transformer_optimization.OrtTransformersOptimization, model, model_type="bert")
        yield "Olive, fp32", Path(model.model_path)
        model = run(quantization.OnnxDynamicQuantization, model, **weights)
    else:
        Registry.register_dataset("feeds")(lambda: [(feed, 0) for feed in feeds])
        Registry.register_dataloader("unbatched")(lambda dataset: dataset)
        data = DataConfig(
            name="calibration",
            load_dataset_config=DataComponentConfig(type="feeds"),
            dataloader_config=DataComponentConfig(type="unbatched"),
        )
        static = quantization.OnnxStaticQuantization
        model = run(
            static,
            model,
            data_config=data,
            activation_type="uint8",
            quant_format="QOperator",
            **weights,
        )
    yield "Olive, int8", Path(model.model_path)
