"""Keeps the Run form's entries through a reload, and while another page is shown.

The server holds them, and the URL only names them. So no link can put a path into a form.
Streamlit's own `bind` would also let Back empty the form.
"""

import secrets
import threading
from typing import Any

import streamlit as st

_PREFIX, _PARAMETER, _OWN = "form-", "draft", "own_draft"
_MOST_DRAFTS = 1000

_lock = threading.Lock()
_drafts: dict[str, dict[str, Any]] = {}


def state_key(name: str) -> str:
    return _PREFIX + name


def persistent(name: str) -> dict[str, Any]:
    """Return the arguments that make a control part of the draft."""
    return {"key": state_key(name), "persist_state": "session"}


def restore() -> None:
    """Fill a new session's form from the draft that its URL names."""
    name = st.query_params.get(_PARAMETER, "")
    if _OWN not in st.session_state and (entries := _drafts.get(name)):
        st.session_state.update(entries)
        st.session_state[_OWN] = name, entries


def save(arrived: bool) -> None:
    """`arrived` says that the visitor has just come from another page."""
    state = st.session_state
    entries = {key: state[key] for key in map(str, state) if key.startswith(_PREFIX)}
    name, before = state.get(_OWN, ("", entries))
    edited = any(entries.get(key, value) != value for key, value in before.items())
    name = name or secrets.token_hex(8) * edited
    state[_OWN] = name, entries
    if name and (arrived or entries != before):
        with _lock:
            _drafts.pop(name, None)
            _drafts[name] = entries
            if len(_drafts) > _MOST_DRAFTS:
                del _drafts[next(iter(_drafts))]
    # Writing the URL on every run would undo each press of Back.
    if name and (edited or arrived) and st.query_params.get(_PARAMETER) != name:
        st.query_params[_PARAMETER] = name
