"""What a sweep knows of a case without holding it."""

from dataclasses import dataclass

from toolkit.base.rows import Record
from toolkit.cases.case import Case, Origin, content_hash, data_hash, input_names, input_tensors
from toolkit.cases.distributions import DISTRIBUTIONS, SMALL_ACTIVATIONS, is_signal
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import Code, code_behind
from toolkit.model.fingerprint import short_hash


@dataclass(frozen=True)
class Description:
    """It is plain data, so reading one runs none of the user's code."""

    name: str
    origin: Origin
    inputs: Record
    """The shape of each input and its dynamic range, as they go into the `params` column."""
    code: Code
    content: str = ""
    """The hash of its model and inputs."""
    is_as_made: bool = True
    """Whether `origin` still gives this very case. A user may have changed its weights since."""
    is_repaired: bool = False
    stresses: tuple[str, ...] = ()
    """The other distributions that its inputs can be redrawn from."""
    data: str = ""
    """The hash of its data, calibration batches and metric."""
    can_calibrate: bool = False
    """Whether it has data or calibration batches, and runs forward."""
    is_rewrite: bool = False
    """Whether it has a reference."""
    is_onnx: bool = False

    def columns(self, training: Record | None = None) -> Record:
        origin = self.origin
        return {
            "family": origin.family,
            "params": {**origin.params, **self.inputs, **(training or {})},
            "distribution": origin.distribution,
            "seed": origin.seed,
        }

    def key(self, training: Record | None = None) -> str:
        """The `case_key` of its rows, unless an earlier case of the sweep has it already."""
        # Seeded draws differ in the last bit between processors, so a case that is as its origin
        # made it has no hash of its data in its key.
        key = short_hash(self.columns(training), "" if self.is_as_made else self.content)
        return short_hash(key, self.data) if self.data else key

    @property
    def detail(self) -> str:
        """What tells it from another case with the same key."""
        return self.content + self.code.digest

    def matches(self, other: "Description") -> bool:
        """Whether another load gave the same case. Its values may come from an unseeded source."""
        mine, theirs = ((d.origin.params, d.inputs, d.code.digest) for d in (self, other))
        return mine == theirs

    @property
    def changed(self) -> str:
        """The message for a case that does not match."""
        return f"{self.name} changed while the sweep ran: run it again."


def describe(case: Case, frozen: FrozenCase) -> Description:
    content = content_hash(case)
    return Description(
        case.name,
        case._origin,
        input_params(case),
        code_behind(frozen.snapshot.sources),
        content,
        is_as_made=content == case._origin.content,
        is_repaired=frozen.snapshot.casts_inputs or frozen.snapshot.plan is not None,
        stresses=stresses(case, frozen),
        data=data_hash(case),
        can_calibrate=bool(frozen.data or frozen.calibration),
        is_rewrite=frozen.snapshot.is_rewrite,
        is_onnx=frozen.snapshot.is_onnx,
    )


def input_params(case: Case) -> Record:
    shapes = zip(input_names(case), input_tensors(case), strict=True)
    params: Record = {"inputs": {name: list(tensor.shape) for name, tensor in shapes}}
    if case.dynamic:
        params["dynamic"] = {name: vars(span) for name, span in case.dynamic.items()}
    return params


def stresses(case: Case, frozen: FrozenCase) -> tuple[str, ...]:
    """The distributions other than the case's own, if it has data to redraw."""
    return tuple(name for name in distributions_of(frozen) if name != case._origin.distribution)


def distributions_of(frozen: FrozenCase) -> tuple[str, ...]:
    if not any(is_signal(tensor) for tensor in frozen.snapshot.inputs):
        return ()
    return (*DISTRIBUTIONS, SMALL_ACTIVATIONS) if frozen.snapshot.biases else DISTRIBUTIONS
