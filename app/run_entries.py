"""What the Run form has collected, and the entries that cannot be used."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import streamlit as st
from run_status import complain
from streamlit.delta_generator import DeltaGenerator

from toolkit.base.errors import UsageError
from toolkit.base.texts import visible
from toolkit.jobs.checks import CHECKER, Kind

_MOST_LISTED, _LIST_PX = 8, 300


@dataclass
class Form:
    tunes: bool = False
    targets: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    has_data: bool = False
    has_onnx: bool = False
    problems: list[str] = field(default_factory=list)
    left_out: int = 0
    """The number of illegal combinations, which do not stop the others."""
    _unchecked: list[tuple[Kind, list[str], DeltaGenerator]] = field(default_factory=list)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Show a wrong entry where it was made, and go on drawing the form."""
        try:
            yield
        except UsageError as error:
            self.problems.append(str(error))
            complain("This entry cannot be used.", str(error))

    def check_later(self, kind: Kind, specs: list[str]) -> None:
        """Keep this place for the verdict. The first takes seconds, so the form is drawn first."""
        self._unchecked.append((kind, specs, st.container()))

    def drop_illegal(self) -> None:
        for kind, specs, place in self._unchecked:
            if not (illegal := CHECKER.problems(kind, specs)):
                continue
            chosen = self.targets if kind == "case" else self.backends
            chosen[:] = [spec for spec in chosen if spec not in illegal]
            with place:
                if len(illegal) == len(specs):
                    self.problems += illegal.values()
                    st.error("These values cannot run together.", icon=":material/error:")
                else:
                    self.left_out += len(illegal)
                    st.warning(
                        f"{len(illegal)} of {len(specs)} combinations cannot run. The rest will.",
                        icon=":material/warning:",
                    )
                _list_by_reason(illegal)


def _list_by_reason(illegal: dict[str, str]) -> None:
    specs: dict[str, list[str]] = {}
    for spec, reason in illegal.items():
        specs.setdefault(reason, []).append(spec)
    with st.container(height=_LIST_PX if len(illegal) > _MOST_LISTED else "content"):
        for reason, own in specs.items():
            st.text(visible(reason))
            st.code("\n".join(map(visible, own)), language=None, wrap_lines=True)
