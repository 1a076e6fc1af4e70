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
# Without a GPU, every frame of a fade or a pulse is painted by the processor that draws the chart.
# The page's own style would apply only once Plotly has started.
_STILL = b"""<style>
.stElementContainer, [data-testid="stSkeleton"] {
  animation: none !important;
  transition: none !important;
}
</style>"""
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


def _hastening(app: Server) -> Server:
    """Have the browser fetch and compile Plotly at once, and animate nothing meanwhile."""
    files = _SCRIPTS.glob("PlotlyChart.*.js")
    links = [(b"link", f"<./static/js/{f.name}>; rel=modulepreload".encode()) for f in files]

    async def serve(scope: dict[str, Any], receive: object, send: Server) -> None:
        asked = dict(scope.get("headers") or ())
        if b"text/html" in asked.get(b"accept", b""):  # A compressed page could not be added to.
            kept = [pair for pair in scope["headers"] if pair[0] != b"accept-encoding"]
            scope = scope | {"headers": kept}
        extra = b""

        async def amended(message: dict[str, Any]) -> None:
            nonlocal extra
            headers = list(message.get("headers") or ())
            given = dict(headers)
            # A downloaded report is HTML too.
            is_page = given.get(b"content-type", b"").startswith(b"text/html")
            if is_page and not given.keys() & {b"content-disposition", b"content-encoding"}:
                headers = [pair for pair in headers if pair[0] != b"content-length"]
                message, extra = message | {"headers": headers + links}, _STILL
            elif extra and "body" in message:
                body = message["body"].replace(b"</head>", extra + b"</head>")
                message = message | {"body": body}
            await send(message)

        await app(scope, receive, amended)

    return serve


MIDDLEWARE: list[Any] = [(_hastening, (), {})]  # Each with its further arguments.
