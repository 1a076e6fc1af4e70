"""Draws a form control for each parameter of a family or option of a backend, by its type."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from toolkit.base.specs import describe_kinds, exact_text
from toolkit.jobs.capabilities import Parameter

Texts = dict[str, list[str]]


def persistent(key: str) -> dict[str, Any]:
    """Return the arguments that make a control keep its value while another page is shown."""
    return {"key": f"form-{key}", "persist_state": "session"}


def controls(owner: str, parameters: Sequence[Parameter], several: bool, columns: int) -> Texts:
    """Draw the controls, and return each one's texts: one, or with `several` any number."""
    texts = {}
    for start in range(0, len(parameters), columns):
        line = zip(st.columns(columns), parameters[start : start + columns], strict=False)
        for column, parameter in line:
            with column:
                control = _several if several else _one
                texts[parameter.name] = control(f"{owner}-{parameter.name}", parameter)
    return texts


def _one(key: str, parameter: Parameter) -> list[str]:
    name, default, keep = parameter.name, parameter.default, persistent(key)
    value: Any
    if parameter.kinds == ("bool",):
        value = st.segmented_control(
            name, ["false", "true"], default=exact_text(default), required=True, **keep
        )
    elif parameter.closed or ("text" in parameter.kinds and len(parameter.examples) > 1):
        options = _examples(parameter)
        value = st.selectbox(
            name,
            options,
            options.index(exact_text(default)) if exact_text(default) in options else None,
            format_func=_shown,
            accept_new_options=not parameter.closed,
            help=None
            if parameter.closed
            else f"Choose, or type {describe_kinds(parameter.kinds)}.",
            **keep,
        )
    elif parameter.kinds == ("int",):
        value = st.number_input(name, value=default, step=1, **keep)
    elif parameter.kinds == ("float",):
        value = st.number_input(name, value=default, step=abs(default) or 0.1, format="%g", **keep)
    else:
        usual = "" if default is None else exact_text(default)
        hint = f"Type {describe_kinds(parameter.kinds)}."
        value = st.text_input(
            name, usual, placeholder=_shown(exact_text(default)), help=hint, **keep
        )
        value = value.strip() or None
    return [] if value is None else [str(value)]


def _several(key: str, parameter: Parameter) -> list[str]:
    # A grid starts from the one case that the user has been editing.
    single = st.session_state.get(persistent(key)["key"])
    first = exact_text(parameter.default) if single in (None, "") else str(single)
    keep, takes = persistent(f"{key}-several"), describe_kinds(parameter.kinds)
    if parameter.kinds == ("bool",):
        return st.segmented_control(
            parameter.name, ["false", "true"], selection_mode="multi", default=[first], **keep
        )
    return st.multiselect(
        parameter.name,
        list(dict.fromkeys([first, *_examples(parameter)])),
        [first] if first not in ("", "none") else [],
        format_func=_shown,
        placeholder=_shown(exact_text(parameter.default)),
        accept_new_options=not parameter.closed,
        help=None if parameter.closed else f"To add a value, type {takes}, then Enter.",
        **keep,
    )


def _examples(parameter: Parameter) -> list[str]:
    return [exact_text(value) for value in parameter.examples]


def _shown(text: str) -> str:
    return text or "(empty)"
