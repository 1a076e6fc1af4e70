"""The `opgauge app` command."""

import importlib.util
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

import toolkit
from toolkit.base.errors import UsageError
from toolkit.cli.options import StoreOption
from toolkit.store.database import store_path

_PORT = "By default the first free one from 8501."
_HOST = "The address to listen on. Whoever can reach it can read the results and start sweeps."


def app(
    store: StoreOption = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help=_PORT)] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help=_HOST)] = "localhost",
) -> None:
    """Open the dashboard."""
    if importlib.util.find_spec("streamlit") is None:
        raise UsageError("The dashboard needs Streamlit: pip install streamlit plotly.")
    path, root = store_path(store), Path(toolkit.__file__).parents[1]
    if path.exists():
        from toolkit.store import load

        load(path, run_id="")  # A file that is no store is refused here, not in the browser.
    _require_free(host, port)
    settings = {
        "server.address": host,
        # Without this, Streamlit asks a web service for the machine's public address.
        "browser.serverAddress": "localhost" if host in ("0.0.0.0", "::") else host,
        "browser.gatherUsageStats": "false",
    } | ({"server.port": str(port)} if port else {})
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(find_script(root))]
    command += [f"--{name}={value}" for name, value in settings.items()]
    # A plain checkout is on no path that the new process would search.
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))
    os.execve(
        sys.executable, [*command, "--", f"--store={path}"], os.environ | {"PYTHONPATH": paths}
    )


def find_script(root: Path) -> Path:
    """Find the dashboard's script: in `opgauge_app` for a wheel, or in `app` for a checkout."""
    for folder in ("opgauge_app", "app"):
        if (script := root / folder / "streamlit_app.py").is_file():
            return script
    raise UsageError(f"The dashboard's files are missing from {root}: install opgauge again.")


def _require_free(host: str, port: int | None) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not host:  # It would mean every address, and is more likely an unset variable.
            raise OSError("the host is empty")
        socket.create_server((host, port or 0), family=family).close()
    except (OSError, TypeError) as error:
        place = f"{host}:{port}" if port else repr(host)
        raise UsageError(
            f"Cannot listen on {place} ({error}): choose another --host or --port."
        ) from error
