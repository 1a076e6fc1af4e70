"""Draws the Run page's form: the cases, and the backends, precisions and settings to run them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import run_cases
import streamlit as st
from run_controls import controls
from run_draft import persistent, state_key
from run_entries import Form

from toolkit.base.errors import UsageError
from toolkit.base.precisions import CALIBRATORS, ONNX_PRECISIONS, PRECISIONS
from toolkit.base.settings import MODES
from toolkit.base.specs import parse_spec
from toolkit.base.texts import visible
from toolkit.jobs.access import is_free_text
from toolkit.jobs.capabilities import BackendCapabilities, Capabilities, Device, capabilities
from toolkit.jobs.request import TUNING_DEFAULTS, combinations

_SWEEP, _TUNE = "Sweep", "Tune"
_TASKS = {
    _SWEEP: "Measure each case under each backend and precision that you choose.",
    _TUNE: "Search for one case's fastest choice within a budget, and save it as a bundle.",
}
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
    "budget": ("Budget", 0.0, 0.001),
    "time_limit": ("Time limit (s)", 1, 60),
}
_SWEEPING, _TRAINING = ("timing_budget", "timeout", "threads", "seed"), ("steps", "lr")
# A caption would read Markdown in a plug-in's message, so plain text is made to look like one.
_SMALL_NOTES = """<style>
.st-key-backends [data-testid=stText] {padding-left: 1.5rem; opacity: 0.75}
.st-key-backends [data-testid=stText] * {font-size: 0.8rem; line-height: 1.3}
[class*=st-key-backend-] {min-height: 2.5rem}
</style>"""


def show(known: Capabilities, local: bool) -> Form:
    with st.container(horizontal=True, vertical_alignment="center"):
        task = st.segmented_control(
            "Task",
            list(_TASKS),
            default=_SWEEP,
            required=True,
            label_visibility="collapsed",
            **persistent("task"),
        )
        st.caption(_TASKS[task], width="stretch")
    form = Form(tunes=task == _TUNE)
    what, how = st.columns([3, 2], gap="large")
    st.html(_SMALL_NOTES)
    # Directly in a column, a row of pills would scroll instead of wrapping.
    with what.container():
        st.markdown("##### Cases")
        run_cases.show(form, known, local)
    with how.container():
        st.markdown("##### Budget" if form.tunes else "##### Backends and precisions")
        place = _device(form, known)
        if form.tunes:
            _budget(form, known)
        else:
            _choices(form, known, place, local)
    return form


def _device(form: Form, known: Capabilities) -> str:
    usual = place = next(iter(known.devices))
    if len(known.devices) > 1:
        place = st.selectbox("Device", list(known.devices), **persistent("device"))
    form.settings |= {} if place == usual else {"device": place}
    return place


def _budget(form: Form, known: Capabilities) -> None:
    _numbers(form, [*TUNING_DEFAULTS, "threads", "seed"], known.settings | TUNING_DEFAULTS)
    st.caption(
        "For a case with data, the budget is the most that its score may drop: 0.01 is one point "
        "of accuracy. Without data, it is the most relative error against float64."
    )


def _choices(form: Form, known: Capabilities, place: str, local: bool) -> None:
    device = known.devices[place]
    mode = st.segmented_control(
        "Mode", MODES, default=MODES[0], required=True, help=_MODES, **persistent("mode")
    )
    form.settings |= {} if mode == MODES[0] else {"mode": mode}
    with st.container(border=True, gap="xxsmall", key="backends"):
        for name, backend in device.backends.items():
            ticked = name in device.default_backends[MODES[0]]
            reason = _why_not(backend, form, mode)
            with form.checking():
                _backend(form, name, backend, f"{place}-{name}", ticked, reason, local)
        if any(backend.problem for backend in device.backends.values()):
            st.button("Look again", on_click=_look_again, help="After you have installed one.")
    _precisions(form, device, f"precisions-{place}-{mode == 'train'}", mode)
    _numbers(form, _SWEEPING + _TRAINING * (mode == "train"), known.settings)


def _why_not(backend: BackendCapabilities, form: Form, mode: str) -> str:
    if backend.problem:
        return f"Unavailable. {backend.problem}"
    if mode != MODES[0] and not backend.differentiable:
        return "Inference only: it has no gradients."
    return "It cannot run an ONNX file." if _is_all_onnx(form) and not backend.reads_onnx else ""


def _is_all_onnx(form: Form) -> bool:
    return form.has_onnx and len(form.targets) == 1


def _backend(
    form: Form,
    name: str,
    backend: BackendCapabilities,
    key: str,
    ticked: bool,
    reason: str,
    local: bool,
) -> None:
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
    form.backends += specs
    if specs not in ([], [name]):
        st.text("\n".join(map(visible, specs)))
        # Free text may be a path, which a backend might open as soon as it is set up.
        free = {option.name for option in options if is_free_text(option)}
        if not any(free & parse_spec(spec)[1].keys() for spec in specs):
            form.check_later("backend", specs)


def _precisions(form: Form, device: Device, key: str, mode: str) -> None:
    default = usual = list(device.default_precisions[mode])
    if form.has_data and mode == MODES[0]:
        usual = usual + [name for name, p in PRECISIONS.items() if p.quantised == "int8"]
    if _is_all_onnx(form):
        usual = [name for name in usual if name in ONNX_PRECISIONS]
    # They follow the cases, as on the command line, until the user makes a choice.
    state, before = st.session_state, st.session_state.get(f"usual-{key}")
    if before not in (None, usual) and state.get(state_key(key)) == before:
        state[state_key(key)] = usual
    state[f"usual-{key}"] = usual
    chosen = st.pills(
        "Precisions",
        list(PRECISIONS),
        selection_mode="multi",
        default=default,
        help="\n".join(f"- `{p.name}`: {p.description}" for p in PRECISIONS.values()),
        **persistent(key),
    )
    ways = []
    if any(PRECISIONS[name].calibrator for name in chosen):
        ways = st.pills(
            "Calibrators",
            CALIBRATORS,
            selection_mode="multi",
            default=CALIBRATORS[:1],
            help="How the range of each activation is chosen. Several run as several precisions.",
            **persistent("calibrators"),
        )
    endings = ["" if way == CALIBRATORS[0] else f":calibrator={way}" for way in ways] or [""]
    for name in chosen:
        form.precisions += [name + e for e in endings] if PRECISIONS[name].calibrator else [name]


def _numbers(form: Form, names: Sequence[str], defaults: dict[str, Any]) -> None:
    for start in range(0, len(names), 2):
        for column, name in zip(st.columns(2), names[start : start + 2], strict=False):
            label, least, step = _SETTINGS[name]
            default, shown = defaults[name], "%g" if isinstance(step, float) else "%d"
            value = column.number_input(
                label, least, None, default, step, shown, placeholder="auto", **persistent(name)
            )
            form.settings |= {} if value == default else {name: value}


def _look_again() -> None:
    with contextlib.suppress(UsageError):  # What was found before still stands.
        capabilities(again=True)
