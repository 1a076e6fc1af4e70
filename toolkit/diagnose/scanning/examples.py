"""Hypothesis draws a family's examples and shrinks one. This file holds all use of it."""

import contextlib
import importlib
import inspect
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
from hypothesis import configuration, strategies
from hypothesis.errors import NoSuchExample

from toolkit.base.errors import UsageError, unknown
from toolkit.cases import families
from toolkit.cases.case import Case
from toolkit.cases.catalog import FAMILIES, build_case
from toolkit.cases.distributions import DISTRIBUTIONS

# Hypothesis starts small and follows each draw with near copies, so a scan samples a larger pool.
_POOL_FACTOR, _SMALLEST_POOL = 2, 100


@dataclass(frozen=True)
class Example:
    family: str
    params: tuple[tuple[str, Any], ...]
    """The parameters that differ from the family's defaults."""
    seed: int

    def case(self) -> Case:
        """Build the case, named by the target that `opgauge sweep` takes."""
        case = build_case(self.family, self.family, seed=self.seed, **dict(self.params))
        return replace(case, name=case._origin.target)


class ExampleGenerator:
    """Draws a family's examples. The same arguments give the same ones, whatever trials do."""

    def __init__(self, family: str, count: int, seed: int) -> None:
        if not isinstance(family, str) or family not in FAMILIES:
            raise unknown("family", family, FAMILIES)
        self._module = importlib.import_module(f"{families.__name__}.{family}")
        if not hasattr(self._module, "example"):
            raise UsageError(f"The family {family} cannot be drawn: give it an `example(pick)`.")
        parameters = inspect.signature(self._module.build).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._family, self._count, self._seed = family, count, seed

    def examples(self) -> list[Example]:
        """Return distinct examples, fewer than asked for if the family has no more."""
        pool: dict[Example, None] = {}
        self._search(lambda example: pool.setdefault(example) is not None)
        return random.Random(self._seed).sample(list(pool), min(self._count, len(pool)))

    def shrink(self, start: Example, still_fails: Callable[[Example], bool]) -> None:
        """Offer ever simpler examples to `still_fails`, each of them once."""
        answers: dict[Example, bool] = {}
        raised: list[BaseException] = []

        def condition(example: Example) -> bool:
            # Hypothesis shrinks only what it has drawn, so the pool is drawn again up to `start`.
            if example == start:
                answers[start] = True
            if answers and not raised and example not in answers:
                try:
                    answers[example] = still_fails(example)
                except Exception as error:  # Hypothesis would shrink towards this error.
                    raised.append(error)
            return answers.get(example, False)

        self._search(condition)
        if raised:
            raise raised[0]

    def _search(self, condition: Callable[[Example], bool]) -> None:
        with _temporary_home(), contextlib.suppress(NoSuchExample):
            # Each setting is explicit, since a CI variable or a test suite changes the defaults.
            settings = hypothesis.settings(
                max_examples=_POOL_FACTOR * self._count + _SMALLEST_POOL,
                phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
                verbosity=hypothesis.Verbosity.quiet,
                derandomize=False,
                database=None,
                deadline=None,
                print_blob=False,
            )
            strategy = strategies.composite(self._draw)()
            source = random.Random(self._seed)
            hypothesis.find(strategy, condition, settings=settings, random=source)

    def _draw(self, draw: strategies.DrawFn) -> Example:
        # Only small indices are drawn. Hypothesis mixes larger constants from whatever source is
        # imported into its numbers, and then a seed would not repeat in another program.
        def pick(options: Any) -> Any:
            return options[draw(strategies.integers(0, len(options) - 1))]

        params = self._module.example(pick) | {"distribution": pick(DISTRIBUTIONS)}
        given = tuple((k, v) for k, v in params.items() if v != self._defaults[k])
        return Example(self._family, given, self._seed)


@contextlib.contextmanager
def _temporary_home() -> Iterator[None]:
    """Hypothesis keeps caches in the working directory, even without a database."""
    before = getattr(configuration, "__hypothesis_home_directory", None)
    with tempfile.TemporaryDirectory(prefix="opgauge-") as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(before)
