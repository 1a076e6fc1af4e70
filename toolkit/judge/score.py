"""Scores a model on a case's data, beside eager fp32's score on the same examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.base.errors import summarise
from toolkit.base.spool import Spool
from toolkit.cases.batch_layout import Batch
from toolkit.cases.data import BatchRows
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge import metrics
from toolkit.judge.metrics import CannotScore, Scores
from toolkit.judge.modes import Forward
from toolkit.judge.score_interval import Floats, drop_interval
from toolkit.model import trees


@dataclass(frozen=True)
class Score:
    """Each field but the last is the column of the same name."""

    metric: str
    examples: int
    score: float
    score_drop: float
    score_drop_low: float
    score_drop_high: float
    nonfinite_batches: int
    """How many batches have NaN or Inf where eager fp32 has none."""


@dataclass(frozen=True)
class _Pass:
    """One model's scores over all of the data."""

    values: Floats
    weights: Floats
    """How many examples each value is the mean of."""
    resolution: float
    examples: int
    nonfinite: list[int]
    """The count of NaN and Inf in each batch's results."""

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))


class Scorer:
    def __init__(
        self, frozen: FrozenCase, baseline: Forward, last_op: str, on_batch: Callable[[], None]
    ) -> None:
        """This scores the baseline. `last_op` is the one that computes the model's result."""
        assert frozen.data
        self._data, self._names, self._last_op = frozen.data, frozen.names, last_op
        self._metric = frozen.snapshot.load_metric()
        self._answers = Spool()
        """Eager fp32's classes or outputs, for the metrics that compare with them."""
        self._place = 0
        """Which of the outputs is scored. A backend may return a tuple for a dataclass."""
        self._name = ""
        """Its name, which finds it in a rewrite's dict of another order."""
        self._baseline = self._go_through(baseline, on_batch, is_baseline=True)
        if not np.isfinite(self._baseline.values).all():
            raise CannotScore(
                f"The metric {self.metric} gives NaN or Inf for eager fp32: make it return a "
                "number for every example."
            )

    @property
    def metric(self) -> str:
        metric: Any = getattr(self._metric, "func", self._metric)
        return (
            metric
            if isinstance(metric, str)
            else getattr(metric, "__name__", type(metric).__name__)
        )

    def score(self, routine: Forward | None, on_batch: Callable[[], None]) -> Score:
        """Without a routine, this is the baseline's own score."""
        before = self._baseline
        after = self._go_through(routine, on_batch) if routine else before
        if after.values.shape != before.values.shape:
            raise CannotScore(
                f"The metric {self.metric} gave {len(after.values)} scores, and "
                f"{len(before.values)} for eager fp32: return one for each example."
            )
        resolution = min(before.resolution, after.resolution)
        low, high = drop_interval(before.values, after.values, before.weights, resolution)
        broken = sum(a > b for a, b in zip(after.nonfinite, before.nonfinite, strict=True))
        # The difference of the two means would put one example in 100 a hair above 0.01.
        drop = float(np.average(before.values - after.values, weights=before.weights))
        return Score(self.metric, before.examples, after.mean, drop, low, high, broken)

    def _go_through(
        self, routine: Forward, on_batch: Callable[[], None], is_baseline: bool = False
    ) -> _Pass:
        found, weights, nonfinite, examples = [], [], [], 0
        for index, some in enumerate(self._data.examples()):
            on_batch()
            (batch,) = self._data.read([some.place])
            result = trees.map_tensors(_for_metrics, _call(routine, batch, some.place, is_baseline))
            if is_baseline and not callable(self._metric):
                self._learn(trees.named_tensors(result, "output"), batch, is_first=not index)
            found.append(scores := self._scores(result, batch, some, index))
            weights.append(_weights(scores, batch.size, some))
            size = len(some.rows) if len(scores.values) == 1 else batch.size
            examples += round(size * float(np.mean(weights[-1] > 0)))
            nonfinite.append(sum(int((~t.isfinite()).sum()) for t in trees.flatten(result)[0]))
        values = np.concatenate([scores.values.numpy() for scores in found])
        resolution = min(scores.resolution for scores in found)
        every = np.concatenate(weights)
        if not every.any():
            raise CannotScore(
                f"Every position of data is padding or has the target {metrics.IGNORED}, so none "
                "can be scored: pass examples with classes."
            )
        return _Pass(values[every > 0], every[every > 0], resolution, examples, nonfinite)

    def _learn(self, outputs: dict[str, Tensor], batch: Batch, is_first: bool) -> None:
        name = metrics.scored_output(outputs)
        output, self._place, self._name = outputs[name], list(outputs).index(name), name
        if is_first and self._metric is None:
            if batch.target is not None and metrics.has_classes(
                output, batch.target, self._last_op
            ):
                self._metric = "accuracy"
            elif metrics.are_logits(outputs, name, self._last_op) or not _is_inexact(output):
                self._metric = "agreement" if batch.target is None else "cosine"
            else:
                self._metric = "cosine"
        if self._metric == "agreement":
            classes = metrics.classes(output, self._last_op)
            self._answers.append(self._without_padding(classes, batch, metrics.IGNORED))
        elif self._metric == "cosine" and output.is_floating_point() and output.dim() > 2:
            self._answers.append(self._without_padding(output, batch, torch.inf))
        elif self._metric == "cosine":
            self._answers.append(output)

    def _without_padding(self, answer: Tensor, batch: Batch, ignored: float) -> Tensor:
        """Mark the results at padded tokens, which mean nothing and would dilute the score."""
        mask = dict(zip(self._names, batch.tensors, strict=True)).get("attention_mask")
        if mask is None or mask.dim() != 2 or answer.shape[:2] != mask.shape:
            return answer
        if mask.is_floating_point():  # It may be one that is added, where 0 is a real token.
            return answer
        return answer.masked_fill((mask == 0).view(*mask.shape, *[1] * (answer.dim() - 2)), ignored)

    def _scores(self, result: Any, batch: Batch, some: BatchRows, index: int) -> Scores:
        if callable(self._metric):
            scores = self._call_function(self._metric, result, batch.target, batch.size, some.place)
            if len(scores.values) > 1 or len(some.rows) == batch.size:
                return scores
            own, target = (_only(part, batch.size, some) for part in (result, batch.target))
            return self._call_function(self._metric, own, target, len(some.rows), some.place)
        outputs = trees.named_tensors(result, "output")
        output = outputs.get(self._name, list(outputs.values())[self._place])
        if self._metric in ("accuracy", "dice"):
            found: Scores = getattr(metrics, self._metric)(output, batch.target, self._last_op)
            return found
        answer = self._answers[index]
        own = output if self._metric == "cosine" else metrics.classes(output, self._last_op)
        if own.shape != answer.shape:
            raise CannotScore(
                f"On batch {some.place + 1} of data, the output's shape differs from the "
                "baseline's: pass a metric function that allows for that."
            )
        return (metrics.cosine if self._metric == "cosine" else metrics.matches)(own, answer)

    def _call_function(
        self, function: Callable[[Any, Any], Any], result: Any, target: Any, size: int, index: int
    ) -> Scores:
        try:
            returned = function(result, target)
        except Exception as error:
            raise CannotScore(
                f"The metric {self.metric} failed on batch {index + 1} of data "
                f"({summarise(error)}): fix it. It is called with the output and the target."
            ) from error
        try:
            values = torch.as_tensor(returned, dtype=torch.float64).detach().cpu().squeeze()
        except (TypeError, ValueError, RuntimeError):
            found = f"a {type(returned).__name__}"
        else:
            if values.dim() == 0 or values.shape == (size,):
                return Scores(values.reshape(-1), _resolution(values, size))
            found = f"shape {tuple(values.shape)}"
        raise CannotScore(
            f"The metric {self.metric} returned {found} for a batch of {size}: return one "
            "score for each example, or their mean."
        )


def _weights(scores: Scores, size: int, some: BatchRows) -> Floats:
    """How many of the scored examples each value stands for."""
    if (count := len(scores.values)) == 1:
        weights = np.array([float(len(some.rows))])
    else:
        weights = np.isin(np.arange(count) * size // count, some.rows).astype(float)
    if scores.skipped is not None:
        weights[scores.skipped.numpy()] = 0
    return weights


def _only(value: Any, size: int, some: BatchRows) -> Any:
    """Cut a result or a target down to some examples, for a function that gives their mean."""
    if isinstance(value, list) and len(value) == size and not trees.flatten(value)[0]:
        return [value[row] for row in some.rows]
    return trees.map_tensors(lambda t: t[list(some.rows)] if t.shape[:1] == (size,) else t, value)


def _resolution(values: Tensor, size: int) -> float:
    """A function's scores may be right or wrong, or the share of a batch that is right."""
    parts = 1 if values.dim() else size
    counts = values * parts
    if (
        (counts - counts.round()).abs() <= 1e-6 * (parts - 1)
    ).all() and 0 <= values.min() <= values.max() <= 1:
        return 1 / parts
    return min(0.5, torch.finfo(torch.float32).eps * float(values.nan_to_num().abs().max()))


def _call(routine: Forward, batch: Batch, index: int, is_baseline: bool) -> Any:
    try:
        return routine.call(InputSet("data", batch.tensors))
    except Exception as error:
        if not is_baseline:
            raise
        raise CannotScore(
            f"The model fails on batch {index + 1} of data ({summarise(error)}): prepare the "
            "data as the example inputs were prepared."
        ) from error


def _for_metrics(tensor: Tensor) -> Tensor:
    """A metric must not add rounding of its own, and NumPy has no bfloat16."""
    narrow = tensor.is_floating_point() and tensor.itemsize != 4
    return tensor.detach().to_dense().to("cpu", torch.float32 if narrow else None, copy=True)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
