"""Draws the Run page's form, which chooses the cases, backends, precisions and settings."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import streamlit as st
from run_controls import controls, persistent
from run_status import complain

from toolkit.analysis.wording import counted
from toolkit.base.errors import UsageError
from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import MODES
from toolkit.base.specs import exact_text
from toolkit.base.texts import visible
from toolkit.jobs.access import is_free_text
from toolkit.jobs.capabilities import BackendCapabilities, Capabilities, Family, capabilities
from toolkit.jobs.request import case_file, combinations

_ONE, _GRID, _NAMED = "One case", "Grid", "Named cases"
_MODES = (
    "forward: inference. backward: gradients too. train: steps of SGD, checked against float64."
)
# The label, the least value and the step.
_SETTINGS: dict[str, tuple[str, Any, Any]] = {
    "timing_budget": ("Timing per trial (s)", 0.01, 0.5),
    "timeout": ("Timeout per trial (s)", 1, 60),
    "threads": ("CPU threads", 1, 1),
    "seed": ("Seed", 0, 1),
    "steps": ("Training steps", 1, 1),
    "lr": ("Learning rate", 1e-9, 0.01),
}
_TRAINING = ("steps", "lr")
# A caption would read Markdown in a plug-in's message, so plain text is made to look like one.
_SMALL_NOTES = """<style>
.st-key-backends [data-testid=stText] {padding-left: 1.5rem; opacity: 0.75}
.st-key-backends [data-testid=stText] * {font-size: 0.8rem; line-height: 1.3}
[class*=st-key-backend-] {min-height: 2.5rem}
</style>"""


@dataclass
class Form:
    targets: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Show a wrong entry where it was made, and go on drawing the form."""
        try:
            yield
        except UsageError as error:
            self.problems.append(str(error))
            complain("This entry cannot be used.", str(error))


def show(known: Capabilities, local: bool) -> Form:
    form = Form()
    what, how = st.columns([3, 2], gap="large")
    st.html(_SMALL_NOTES)
    # Directly in a column, a row of pills would scroll instead of wrapping.
    with what.container():
        st.markdown("##### Cases")
        _cases(form, known, local)
    with how.container():
        st.markdown("##### Backends and precisions")
        _choices(form, known, local)
    return form


def _cases(form: Form, known: Capabilities, local: bool) -> None:
    names = list(known.families)
    chosen = st.pills(
        "Families", names, selection_mode="multi", default=names[:1], **persistent("families")
    )
    for name in chosen:
        with st.container(border=True, key=f"family-{name}"), form.checking():
            form.targets += _family(name, known.families[name])
    sizes = {s: sum(len(f.suites[s]) for f in known.families.values()) for s in known.suites}
    form.targets += st.pills(
        "Whole suites",
        known.suites,
        selection_mode="multi",
        format_func=lambda suite: f"{suite} ({counted(sizes[suite], 'case')})",
        help="Named cases of every family. Those of `large` are sized to fill a GPU.",
        **persistent("suites"),
    )
    if not local:
        st.caption("A case file is code, so it can be named only on a dashboard at localhost.")
    elif path := st.text_input(
        "Case file",
        placeholder="/path/to/my_model.py",
        help="A Python file with `Model` and `get_inputs()`. Its code runs when the sweep starts.",
        **persistent("file"),
    ).strip():
        with form.checking():
            form.targets.append(case_file(path))


def _family(name: str, family: Family) -> list[str]:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"**{name}**", help=family.summary, width="stretch")
        way = st.segmented_control(
            f"Cases of {name}",
            [_ONE, _GRID, _NAMED],
            default=_ONE,
            required=True,
            label_visibility="collapsed",
            **persistent(f"{name}.way"),
        )
    if way == _NAMED:
        labels = list(dict.fromkeys(label for suite in family.suites.values() for label in suite))
        picked = st.multiselect("cases", labels, list(family.suites["core"]), **persistent(name))
        return [f"{name}/{label}" for label in picked]
    if way == _GRID:
        st.caption("Give a parameter several values. Every combination is a case.")
    editable = [parameter for parameter in family.parameters if parameter.kinds]
    texts = controls(name, editable, way == _GRID, columns=2 if way == _GRID else 3)
    # A family's bare name would mean all its core cases, so the usual case spells out a default.
    first = next(parameter for parameter in editable if parameter.default is not None)
    usual = f"{name}:{first.name}={exact_text(first.default)}"
    return [usual if target == name else target for target in combinations(name, editable, texts)]


def _choices(form: Form, known: Capabilities, local: bool) -> None:
    usual = place = next(iter(known.devices))
    if len(known.devices) > 1:
        place = st.selectbox("Device", list(known.devices), **persistent("device"))
    device = known.devices[place]
    mode = st.segmented_control(
        "Mode", MODES, default=MODES[0], required=True, help=_MODES, **persistent("mode")
    )
    form.settings |= {} if place == usual else {"device": place}
    form.settings |= {} if mode == MODES[0] else {"mode": mode}
    with st.container(border=True, gap="xxsmall", key="backends"):
        for name, backend in device.backends.items():
            ticked = name in device.default_backends[MODES[0]]
            with form.checking():
                form.backends += _backend(name, backend, f"{place}-{name}", ticked, mode, local)
        if any(backend.problem for backend in device.backends.values()):
            st.button("Look again", on_click=_look_again, help="After you have installed one.")
    form.precisions = st.pills(
        "Precisions",
        list(PRECISIONS),
        selection_mode="multi",
        default=device.default_precisions[mode],
        help="\n".join(f"- `{p.name}`: {p.description}" for p in PRECISIONS.values()),
        **persistent(f"precisions-{place}-{mode == 'train'}"),
    )
    names = [name for name in _SETTINGS if mode == "train" or name not in _TRAINING]
    for pair in zip(names[::2], names[1::2], strict=True):
        for column, name in zip(st.columns(2), pair, strict=True):
            label, least, step = _SETTINGS[name]
            default, shown = known.settings[name], "%g" if isinstance(step, float) else "%d"
            value = column.number_input(
                label, least, None, default, step, shown, placeholder="auto", **persistent(name)
            )
            form.settings |= {} if value == default else {name: value}


def _backend(
    name: str, backend: BackendCapabilities, key: str, ticked: bool, mode: str, local: bool
) -> list[str]:
    reason = backend.problem and f"Unavailable. {backend.problem}"
    if not reason and mode != MODES[0] and not backend.differentiable:
        reason = "Inference only: it has no gradients."
    options = [option for option in backend.options if local or not is_free_text(option)]
    texts = {}
    with st.container(horizontal=True, vertical_alignment="center", key=f"backend-{name}"):
        if reason:
            chosen = st.checkbox(name, False, disabled=True, key=f"{key}-off", width="stretch")
        else:
            chosen = st.checkbox(name, ticked, width="stretch", **persistent(key))
        if chosen and options:
            with st.popover("Options", type="tertiary"):
                st.caption("Several values run as several backends.")
                texts = controls(key, options, several=True, columns=1)
    if note := reason or (backend.builds_only and f"Builds only. {backend.builds_only}"):
        st.text(visible(note))
    specs = combinations(name, options, texts) if chosen else []
    if specs not in ([], [name]):
        st.text("\n".join(map(visible, specs)))
    return specs


def _look_again() -> None:
    with contextlib.suppress(UsageError):  # What was found before still stands.
        capabilities(again=True)
