"""Draws a form control for each parameter of a family or option of a backend, by its type.

A control that takes typed values lists no options, since Enter would pick the nearest of them.
"""

from collections.abc import Sequence
from typing import Any

import streamlit as st
from run_draft import persistent, state_key

from toolkit.base.specs import describe_kinds, exact_text
from toolkit.jobs.capabilities import Parameter

Texts = dict[str, list[str]]

_MOST_EXAMPLES = 4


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


def start_grid(owner: str, parameters: Sequence[Parameter]) -> None:
    """Fill a grid's untouched controls with the one case that the user has been editing."""
    for parameter in parameters:
        key = state_key(f"{owner}-{parameter.name}")
        single = st.session_state.get(key)
        text = exact_text(parameter.default) if single in (None, "") else str(single).strip()
        if text not in ("", "none") and f"{key}-several" not in st.session_state:
            st.session_state[f"{key}-several"] = [text]


def _one(key: str, parameter: Parameter) -> list[str]:
    name, default, keep = parameter.name, parameter.default, persistent(key)
    value: Any
    if parameter.kinds == ("bool",):
        value = st.segmented_control(
            name, ["false", "true"], default=exact_text(default), required=True, **keep
        )
    elif parameter.closed:
        options, usual = _examples(parameter), exact_text(default)
        first = options.index(usual) if usual in options else None
        value = st.selectbox(name, options, first, format_func=_shown, **keep)
    elif parameter.kinds == ("int",):
        value = st.number_input(name, value=default, step=1, **keep)
    else:  # A number's control would round a float that has many digits.
        usual = "" if default is None else exact_text(default)
        value = st.text_input(
            name, usual, placeholder=_shown(exact_text(default)), help=_hint(parameter), **keep
        )
        value = value.strip() or None
    return [] if value is None else [str(value)]


def _several(key: str, parameter: Parameter) -> list[str]:
    name, default = parameter.name, exact_text(parameter.default)
    keep = persistent(f"{key}-several")
    if parameter.kinds == ("bool",):
        return st.segmented_control(
            name, ["false", "true"], selection_mode="multi", default=[default], **keep
        )
    if parameter.closed:
        options = _examples(parameter)
        return st.multiselect(
            name, options, format_func=_shown, placeholder=_shown(default), select_all=False, **keep
        )
    hint = f"{_hint(parameter)} Press Enter after each value."
    return st.multiselect(
        name, [], placeholder=_shown(default), accept_new_options=True, help=hint, **keep
    )


def _hint(parameter: Parameter) -> str:
    examples = [f"`{text or repr('')}`" for text in _examples(parameter)[:_MOST_EXAMPLES]]
    such_as = f" For example: {', '.join(examples)}." * (len(examples) > 1)
    return f"Type {describe_kinds(parameter.kinds)}.{such_as}"


def _examples(parameter: Parameter) -> list[str]:
    return [exact_text(value) for value in parameter.examples]


def _shown(text: str) -> str:
    return text or "(empty)"
