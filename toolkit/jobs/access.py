"""Who may name a file. A case file is code, so only someone at this machine may."""

import importlib.util
import ipaddress
import pkgutil
import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

import psutil

from toolkit.base.errors import UsageError
from toolkit.base.specs import parse_spec
from toolkit.jobs.capabilities import Parameter, capabilities

# No slash, and a dot only inside a number, so that it can neither be a path nor end like one.
_VALUE = r"(?:[\w,+ -]|\.(?=\d))*"
_BUILT_IN = re.compile(rf"(\w+)(?:/(?:[\w-]|\.(?=\d))+)?(?::\w+={_VALUE})*(?:@[a-z-]+)?", re.ASCII)
_PROXY_HEADERS = {"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}
_PLAIN_SETTINGS = {"device", "mode", "threads", "seed", "steps", "lr", "timeout", "timing_budget"}
_PLAIN_SETTINGS |= {"budget", "time_limit"}
_REMEDY = "start the dashboard on localhost, or use the command line"


def is_local(address: str | None, headers: Mapping[str, str]) -> bool:
    """Whether this server listens on localhost alone, and the visitor came by that name.

    The sockets are asked as well as the setting, which can be changed after they are bound. The
    headers give away a proxy, and a foreign site whose name resolves to this machine.
    """
    sent = {name.lower(): value for name, value in headers.items()}
    try:
        process = psutil.Process()
        sockets = getattr(process, "net_connections", None) or process.connections
        hosts = [s.laddr.ip for s in sockets("tcp") if s.status == psutil.CONN_LISTEN]
        if "host" in sent:
            hosts.append(urlsplit(f"//{sent['host']}").hostname)
        if "origin" in sent:
            hosts.append(urlsplit(sent["origin"]).hostname)
    except (psutil.Error, OSError, ValueError):
        return False
    return all(map(_is_loopback, [address, *hosts])) and not _PROXY_HEADERS & sent.keys()


def is_built_in(target: str) -> bool:
    """Whether a target is a family, one of its named cases, or a family with plain parameters."""
    spec = importlib.util.find_spec("toolkit.cases.families")  # Importing it would load torch.
    assert spec is not None
    families = {module.name for module in pkgutil.iter_modules(spec.submodule_search_locations)}
    match = _BUILT_IN.fullmatch(target)
    return match is not None and match[1] in families


def is_free_text(option: Parameter) -> bool:
    """Such an option may be a path, as TensorRT's `engine_dir` is, or a plug-in's library."""
    return "text" in option.kinds and not option.closed


def require_harmless(
    targets: Iterable[str], backends: Iterable[str], settings: Iterable[str] = ()
) -> None:
    """Refuse whatever could name a file or a hub model, for a visitor who may be elsewhere."""
    for setting in settings:
        if setting not in _PLAIN_SETTINGS:
            raise UsageError(f"The setting {setting} may name a file: {_REMEDY}.")
    for target in targets:
        if not is_built_in(target) and target not in capabilities().suites:
            raise UsageError(f"{target!r} may name a file, which is code: {_REMEDY}.")
    for backend in backends:
        name, texts = parse_spec(backend)
        if not texts:
            continue
        known = next(iter(capabilities().devices.values())).backends.get(name)
        plain = {o.name: o for o in (known.options if known else ()) if not is_free_text(o)}
        for key, text in texts.items():
            if key not in plain:
                raise UsageError(f"The option {key} of {name} may name a file: {_REMEDY}.")
            plain[key].read(text)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
