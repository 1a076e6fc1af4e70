"""Defines the columns of a trial's row and of its detail records."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    kind: str
    """One of text, json, time, int, float and bool."""
    meaning: str


def _columns(*rows: tuple[str, str, str]) -> dict[str, Column]:
    return {name: Column(kind, meaning) for name, kind, meaning in rows}


_ERRORS = (
    ("error", "float", "relative L2 error against float64"),
    ("max_error", "float", "largest absolute error over the reference's largest magnitude"),
    ("max_abs_error", "float", "largest absolute error"),
    ("floor", "float", "the relative L2 error that this precision's rounding explains"),
    ("excess", "float", "error as a multiple of the floor, in the worse of the two norms"),
)
_SPEED = (
    ("latency_ms", "float", "median time that a caller waits for one call or training step"),
    ("latency_p95_ms", "float", "its 95th percentile, given at least 20 timed calls"),
    ("baseline_ms", "float", "median latency of the baseline, timed in turns with it"),
    ("speedup", "float", "median of the paired ratios, the baseline over this"),
    ("speedup_low", "float", "lower end of the speed-up's 95% interval"),
    ("speedup_high", "float", "upper end of that interval"),
    ("inconclusive", "bool", "the interval is more than 10% wide"),
)

TRIALS = _columns(
    ("case", "text", "the case's name"),
    ("backend", "text", "the backend's name"),
    ("options", "json", "its options that differ from the defaults"),
    ("precision", "text", "the precision asked for"),
    ("mode", "text", "forward, backward or train"),
    ("status", "text", "the outcome"),
    *_ERRORS,
    *_SPEED,
    ("stage", "text", "the stage that failed"),
    ("message", "text", "cause and remedy, and anything else to know about the numbers"),
    ("error_vs_eager", "float", "`error` over eager's at the same precision"),
    ("nonfinite_count", "int", "NaN and Inf entries where the reference has none"),
    ("top1_agreement", "float", "for logits, the share of rows with the reference's argmax"),
    ("within_tolerance", "bool", "every entry met the sweep's `rtol` and `atol`, if given"),
    ("weak_check", "bool", "zeros, or another input's output, would have passed too"),
    ("mutates_inputs", "bool", "the call changed its inputs"),
    ("emulated", "bool", "it computed in another precision than asked"),
    ("kernels", "text", "what really ran, with counts"),
    ("compiles", "int", "how many times it was compiled"),
    ("recompiles", "int", "compiles after the first"),
    ("graph_breaks", "int", "places where the compiler split the graph"),
    ("fallbacks", "int", "ops that ran eagerly instead of compiled"),
    ("compile_s", "float", "time to compile; a cached artifact keeps the time of its real build"),
    ("cache_hit", "bool", "the artifact came from a cache"),
    ("first_call_ms", "float", "the first call after compiling"),
    ("device_ms", "float", "on a GPU, the kernels' own time with a cold L2 cache"),
    ("launch_bound", "bool", "on a GPU, the kernels take under half of the latency"),
    ("peak_memory_mb", "float", "MiB that the first call took, beyond its weights and inputs"),
    ("flops", "float", "floating-point operations that one call needs"),
    ("bytes", "float", "bytes of inputs, weights and results that one call must move"),
    ("peak_gflops", "float", "the machine's measured arithmetic ceiling, GFLOP/s"),
    ("peak_gbps", "float", "its measured bandwidth at this size, GB/s"),
    ("bound", "text", "which ceiling limits the case: compute or memory"),
    ("roofline_share", "float", "the time at that ceiling over `latency_ms`"),
    ("artifact", "text", "path of the built engine or graph"),
    ("exporter", "text", "what wrote the ONNX graph"),
    ("opset", "int", "its ONNX opset"),
    ("tf32", "bool", "TF32 was allowed and the device has it"),
    ("family", "text", "a built-in family, `file` or `custom`"),
    ("params", "json", "the case's parameters, input shapes and training settings"),
    ("distribution", "text", "what the inputs were drawn from, or `given`"),
    ("seed", "int", "the seed of the case and of every draw made for it"),
    ("threads", "int", "CPU threads, the same for the backend and the baseline"),
    ("device", "text", "such as cpu or cuda:0"),
    ("machine", "text", "the processor, and the GPU if one was used"),
    ("versions", "json", "of Python, the libraries and the backend"),
    ("created_at", "time", "when the trial ended"),
    ("run_id", "text", "shared by the rows of one sweep"),
    ("case_key", "text", "content hash of the case"),
    ("trial_key", "text", "content hash of the case, backend, precision, mode and threads"),
    ("tool", "text", "what made the row: sweep, tune, scan, explain or repair"),
    ("target", "text", "what names the case on the command line; empty for a `Case` object"),
    ("settings", "json", "the sweep's `timeout`, `timing_budget`, `rtol` and `atol`"),
    ("resume_key", "text", "hash of all that must be unchanged for `resume` to reuse the row"),
    ("repaired", "bool", "the model is a mixed-precision one from `repair`"),
    ("format_version", "int", "the store format that first held the row; empty for 1 and 2"),
    ("traceback", "text", "the Python traceback of the exception that ended the trial"),
    ("metric", "text", "what scores the case's `data`: a built-in name, or the function's"),
    ("examples", "int", "how many examples `data` has"),
    ("score", "float", "the metric's mean over all of `data`; higher is better"),
    ("score_drop", "float", "the baseline's score minus this one"),
    ("score_drop_low", "float", "lower end of the drop's paired 95% interval"),
    ("score_drop_high", "float", "upper end of that interval"),
    ("baseline", "text", "what the speed-up and the drop are against; if empty, eager fp32"),
    ("quantisation", "text", "how the backend's scheme stores activations and weights"),
    ("calibration", "text", "the inputs that set the activations' ranges, and the method"),
    ("segments", "int", "with `partial=true`, how many parts of the model were compiled"),
    ("offloaded_share", "float", "their share of the model's floating-point operations"),
    ("host", "text", "the computer's name, or `OPGAUGE_HOST`; if empty, it matches any"),
    ("data_key", "text", "content hash of the case's data, calibration batches and metric"),
)

DETAILS = {
    "outputs": _columns(
        ("shape", "text", "the input shapes"),
        ("tensor", "text", "an output, gradient, loss or weight update"),
        ("status", "text", "its own verdict"),
        *_ERRORS,
        ("nonfinite_count", "int", "its NaN and Inf entries"),
    ),
    "shapes": _columns(
        ("shape", "text", "the input shapes"),
        ("point", "text", "given, min, opt, max, odd-low or odd-high"),
        ("status", "text", "the verdict at these shapes"),
        *_ERRORS,
        *_SPEED,
    ),
    "steps": _columns(
        ("step", "int", "counted from 1; the last record holds only the loss after training"),
        ("loss", "float", "before the step's update"),
        ("reference_loss", "float", "the same in float64"),
        ("loss_error", "float", "relative error of the loss"),
        ("grad_error", "float", "the worst parameter gradient's `error`"),
        ("update_error", "float", "the worst weight update's `error`"),
        ("loss_scale", "float", "the factor on the loss; 1 without loss scaling"),
    ),
    "samples": _columns(
        ("shape", "text", "the input shapes"),
        ("pair", "int", "the pair of blocks, in order"),
        ("baseline_ms", "float", "median call of the baseline's block"),
        ("latency_ms", "float", "median call of the trial's block"),
    ),
    "residuals": _columns(
        ("shape", "text", "the input shapes"),
        ("tensor", "text", "the first output, or the tensor with the largest excess"),
        ("dims", "json", "that tensor's shape"),
        ("worst_index", "json", "the index of its largest absolute error"),
        ("histogram", "json", "absolute errors: `exact`, `nonfinite`, `log10_edges` and `counts`"),
        ("profiles", "json", "for each axis, the largest absolute error in equal stretches of it"),
        ("plane", "json", "the same over two `axes` at once, as `values`; null is NaN or Inf"),
    ),
    "parts": _columns(
        ("segment", "int", "counted from 1; empty for an op that is left to PyTorch"),
        ("ops", "text", "the segment's ops, with counts, or the one op"),
        ("module", "text", "the segment's first and last module, or the op's own"),
        ("reason", "text", "why the op is left to PyTorch"),
        ("share", "float", "its share of the model's floating-point operations"),
        ("artifact", "text", "path of the segment's engine or graph"),
    ),
    "blame": _columns(
        ("module", "text", "its name in the user's model"),
        ("type", "text", "its class"),
        ("calls", "int", "how often it ran"),
        ("cause", "float", "the output's error with only this module in the precision"),
        ("error", "float", "the error of its own code, on the inputs that it really got"),
        ("accumulated", "float", "the error of its output, with all that it inherited"),
        ("nonfinite", "int", "the NaN and Inf entries that it introduced"),
        ("responsible", "bool", "it is to blame, and none of its children is"),
        ("status", "text", "its verdict when compiled alone"),
        ("event", "text", "overflow, underflow or nan, if one starts here"),
        ("op", "text", "the op at which that starts"),
        ("source", "text", "that op's file, line and code"),
    ),
}

DETAIL_CONTEXT = ("run_id", "trial_key", "case", "distribution", "backend", "options", "precision")
"""The columns of its trial that a loaded detail record carries."""
