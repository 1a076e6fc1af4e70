"""Turns the paths that a user typed or pasted into the target of a model. No file is opened."""

import contextlib
import os
import shlex
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from toolkit.base.errors import UsageError
from toolkit.cases.named_model import HUB_PREFIX, SUFFIXES, NamedModel, absolute, read_named_model

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_KINDS = "a case file (.py), an .onnx or .pt2 file, or hf:NAME"


def typed_model(text: str, data: str = "", metric: str = "", reference: str = "") -> NamedModel:
    """An empty text leaves that part to the target's own options."""
    model = _model(text)
    if reference and model.kind != "python":
        raise UsageError("Only a case file has a reference: empty that field.")
    model = model.using(_path(data), metric or None, _path(reference))
    if model.metric and not model.data and model.kind != "python":
        raise UsageError("The metric has nothing to score: name the data, or clear the metric.")
    return model


def _model(text: str) -> NamedModel:
    problem = None
    for reading in _readings(text):
        try:
            return _existing_model(reading)
        except UsageError as error:
            problem = error  # The last reading is the plainest, so its message is the clearest.
    raise problem or UsageError(f"The model's name is empty: name {_KINDS}.")


def _existing_model(text: str) -> NamedModel:
    if text.lower().startswith(("http://", "https://")):
        raise UsageError(f"{text} is a web address: write a model of the hub as hf:OWNER/NAME.")
    if _exists(absolute(text) / "config.json"):
        text = HUB_PREFIX + text
    model = read_named_model(text)
    if model and model.kind == "hf":
        if not model.location:
            raise UsageError("hf: names no model: write it as hf:OWNER/NAME, or hf:FOLDER.")
        return model
    path = Path(model.location) if model else absolute(text)
    if not _exists(path):
        raise UsageError(f"There is no file at {path}: check the path, and name {_KINDS}.")
    if not (model and path.is_file() and path.name.lower().endswith(SUFFIXES)):
        raise UsageError(f"{path} is not a model: name {_KINDS}.")
    return model


def _path(text: str) -> str | None:
    readings = _readings(text)
    return next((r for r in readings if _exists(absolute(r))), readings[-1] if readings else None)


def _readings(text: str) -> list[str]:
    """List what the text may mean, itself first, since a file's name may hold quotes too.

    File managers copy a path in quotes or as a URL, and terminals escape its spaces.
    """
    readings = [text := text.strip()]
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            readings += words
    prefix = HUB_PREFIX * text.lower().startswith(HUB_PREFIX)
    if (bare := text[len(prefix) :].strip(_QUOTES).strip()) != text[len(prefix) :]:
        readings.append(prefix + bare)
    if bare.lower().startswith("file:/"):
        with contextlib.suppress(ValueError):
            readings.append(prefix + url2pathname(urlsplit(bare).path))
    # Any text passes for a name on the hub, so there the plainest reading goes first.
    if prefix and not _exists(absolute(text[len(prefix) :])):
        readings.reverse()
    return list(filter(None, readings))


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  Path's own raises for a long name.
