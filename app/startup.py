"""Starts the work that the first chart needs before the first visitor asks for it."""

import contextlib
import gc
import importlib
import threading
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import streamlit as st

from toolkit.base.errors import UsageError

Server = Callable[..., Awaitable[None]]

_SCRIPTS = Path(st.__file__).with_name("static") / "static" / "js"
IMPORTED = threading.Event()
"""Clear while the modules are imported: two threads that import pandas at once can deadlock."""
IMPORTED.set()


@contextlib.asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    IMPORTED.clear()
    threading.Thread(target=_prepare, daemon=True).start()
    # Streamlit does this for a plain script, but not for an `st.App`.
    if not st.get_option("server.headless"):
        threading.Thread(target=webbrowser.open, args=[_address()], daemon=True).start()
    yield


def _address() -> str:
    scheme = "https" if st.get_option("server.sslCertFile") else "http"
    host = st.get_option("server.address")
    host = "localhost" if host in (None, "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    path = st.get_option("server.baseUrlPath").strip("/")
    return f"{scheme}://{host}:{st.get_option('server.port')}/{path}"


def _prepare() -> None:
    try:
        import charts
        import source

        importlib.import_module("result_tables")
        charts.blank().to_json()
        gc.freeze()  # Or each full collection would walk these modules, in the middle of a click.
    finally:
        IMPORTED.set()
    with contextlib.suppress(UsageError):  # The page will say what is wrong.
        if (results := source.own().results()).rows.empty:
            results = source.recorded().results()
        results.select({})


def _preloading(app: Server) -> Server:
    """Have the browser fetch and compile Plotly at once, instead of when the chart arrives."""
    files = _SCRIPTS.glob("PlotlyChart.*.js")
    links = [(b"link", f"<./static/js/{f.name}>; rel=modulepreload".encode()) for f in files]

    async def serve(scope: object, receive: object, send: Server) -> None:
        async def hinted(message: dict[str, Any]) -> None:
            headers = list(message.get("headers") or ())
            if dict(headers).get(b"content-type", b"").startswith(b"text/html"):
                message = message | {"headers": headers + links}
            await send(message)

        await app(scope, receive, hinted)

    return serve


MIDDLEWARE: list[Any] = [(_preloading, (), {})]  # Each with its further arguments.
