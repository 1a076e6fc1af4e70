"""Draws the half of the Run form that chooses the cases: models, families and suites."""

import streamlit as st
from run_controls import controls, start_grid
from run_draft import persistent, state_key
from run_entries import Form

from toolkit.analysis.wording import counted
from toolkit.base.specs import exact_text
from toolkit.jobs.capabilities import Capabilities, Family, Parameter
from toolkit.jobs.request import combinations
from toolkit.jobs.typed_model import typed_model

_ONE, _GRID, _NAMED = "One case", "Grid", "Named cases"
_ONLY_EXAMPLE, _REPLACED = "form_has_only_its_example", state_key("example_is_replaced")
_MODEL = (
    "A Python file with `Model` and `get_inputs()`, an `.onnx` or `.pt2` file, or a Hugging Face "
    "model. Options follow it, as in `hf:NAME:batch=8`. **Starting runs a case file's code, and "
    "a `.pt2` file can run code too.**"
)
_DATA = (
    "Examples to score and calibrate on: lines of text, CSV or JSON Lines with text and labels, a "
    "folder of images with a subfolder for each class, or an `.npz` keyed by input."
)
_METRIC = "`accuracy` and `dice` need labels. `agreement` and `cosine` compare with eager fp32."


def show(form: Form, known: Capabilities, local: bool) -> None:
    if local:
        _own_model(form, known)
        _real_models(form, known)
    else:
        st.caption("Files and hub models can be named only on a dashboard at localhost.")
    models, form.targets = form.targets, []
    names = list(known.families)
    # Emptying the control would not do: a quick next click would send its old value back.
    replaced = st.session_state.get(_REPLACED)
    chosen = st.pills(
        "Families of ops",
        names,
        selection_mode="multi",
        default=[] if replaced else names[:1],
        **persistent("own_families" if replaced else "families"),
    )
    for name in chosen:
        with st.container(border=True, key=f"family-{name}"), form.checking():
            _family(form, name, known.families[name])
    sizes = {s: sum(len(f.suites[s]) for f in known.families.values()) for s in known.suites}
    form.targets += st.pills(
        "Whole suites of ops",
        known.suites,
        selection_mode="multi",
        format_func=lambda suite: f"{suite} ({counted(sizes[suite], 'case')})",
        help="Named cases of every family. Those of `large` are sized to fill a GPU.",
        on_change=_drop_example,
        **persistent("suites"),
    )
    form.targets += models  # They take the longest, so the other rows come first.
    example = _usual_case(names[0], known.families[names[0]])
    st.session_state[_ONLY_EXAMPLE] = form.targets == [example] and not form.problems


def _drop_example() -> None:
    """The form opens with one case as an example, which the user's own choice replaces."""
    if st.session_state.get(_ONLY_EXAMPLE):
        st.session_state[_REPLACED] = True


def _own_model(form: Form, known: Capabilities) -> None:
    text = st.text_input(
        "Case file or model",
        placeholder="model.py, model.onnx, model.pt2 or hf:NAME",
        help=_MODEL,
        on_change=_drop_example,
        **persistent("model"),
    ).strip()
    if not text:
        return
    if text in (*known.models, "models"):
        form.targets += known.models if text == "models" else [text]
        form.has_data = True
        return
    with st.container(border=True, key="model"):
        left, right = st.columns([2, 1])
        data = left.text_input("Data", placeholder="optional", help=_DATA, **persistent("data"))
        metric = right.selectbox(
            "Metric", known.metrics, None, placeholder="auto", help=_METRIC, **persistent("metric")
        )
        reference = st.text_input(
            "Reference",
            placeholder="optional",
            help="For a case file: another, whose `Model` is the original that yours must match.",
            **persistent("reference"),
        )
        with form.checking():
            model = typed_model(text, data, metric or "", reference.strip())
            form.targets.append(model.text)
            form.has_data, form.has_onnx = bool(model.data), model.kind == "onnx"


def _real_models(form: Form, known: Capabilities) -> None:
    chosen = st.pills(
        "Real models",
        known.models,
        selection_mode="multi",
        format_func=lambda target: target.partition("/")[2],
        help="The `models` suite. Each has its own data, and a first run may download it.",
        on_change=_drop_example,
        **persistent("models"),
    )
    form.targets += [target for target in chosen if target not in form.targets]
    form.has_data |= bool(chosen)


def _family(form: Form, name: str, family: Family) -> None:
    editable = _editable(family)

    def change_way() -> None:
        if st.session_state[state_key(f"{name}.way")] == _GRID:
            start_grid(name, editable)

    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"**{name}**", help=family.summary, width="stretch")
        way = st.segmented_control(
            f"Cases of {name}",
            [_ONE, _GRID, _NAMED],
            default=_ONE,
            required=True,
            label_visibility="collapsed",
            on_change=change_way,
            **persistent(f"{name}.way"),
        )
    if way == _NAMED:
        labels = list(dict.fromkeys(label for suite in family.suites.values() for label in suite))
        picked = st.multiselect("cases", labels, list(family.suites["core"]), **persistent(name))
        form.targets += [f"{name}/{label}" for label in picked]
        return
    if way == _GRID:
        st.caption("Type each value, then Enter. Every combination is a case.")
    texts = controls(name, editable, way == _GRID, columns=2 if way == _GRID else 3)
    targets = combinations(name, editable, texts)
    if targets == [name]:
        form.targets.append(_usual_case(name, family))
    else:
        form.targets += targets
        form.check_later("case", targets)


def _usual_case(name: str, family: Family) -> str:
    """A family's bare name would mean all its core cases, so this spells out a default."""
    first = next(parameter for parameter in _editable(family) if parameter.default is not None)
    return f"{name}:{first.name}={exact_text(first.default)}"


def _editable(family: Family) -> list[Parameter]:
    return [parameter for parameter in family.parameters if parameter.kinds]
