"""The `opgauge verify` command."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit.cli.streams import CHECK_FAILED, stdout_to_stderr, write

if TYPE_CHECKING:
    from toolkit.deploy.bundle.verification import Verification

_FOLDER = "A folder that opgauge tune or tk.save_bundle wrote."


def verify(folder: Annotated[str, typer.Argument(metavar="DIR", help=_FOLDER)]) -> None:
    """Check a bundle's files, then judge and time it on this machine."""
    from toolkit.deploy.bundle import verification

    with stdout_to_stderr():
        found = verification.verify(folder)
    write(sys.stdout, _report(found))
    if found.problems:
        raise typer.Exit(CHECK_FAILED)


def _report(found: "Verification") -> str:
    from toolkit.cli.page import Page

    page, manifest = Page(), found.manifest
    if found.intact:
        page.line(_title(found), "bold")
        for head, text in _findings(found):
            page.hanging(f"  {head:<9}", text)
        for note in manifest["notes"]:
            page.line(note, "dim")
    for problem in found.problems:
        page.hanging("FAILED: ", problem, "red")
    if not found.problems:
        page.line("The bundle passes on this machine.", "green")
    return page.text()


def _title(found: "Verification") -> str:
    from toolkit.analysis.wording import counted
    from toolkit.base.specs import exact_spec

    manifest = found.manifest
    choice = f"{exact_spec(manifest['backend'], manifest['options'])} {manifest['precision']}"
    return f"{manifest['case']}: {choice}, {counted(manifest['threads'], 'thread')}"


def _findings(found: "Verification") -> list[tuple[str, str]]:
    from toolkit.analysis.wording import counted, error_text, excess_text

    manifest = found.manifest
    lines = [("files", f"{counted(len(manifest['checksums']), 'checksum')} match")]
    for shapes, worst in found.samples.items():
        share = f"{excess_text(worst.share_of_allowed)} of what is allowed"
        lines.append(("sample", f"{shapes}: error {error_text(worst.error)}, {share}"))
    if layers := found.layers:
        right = f"{len(layers.errors) - len(layers.wrong)} of {len(layers.errors)}"
        lines.append(("layers", f"{right} tensors match the recorded run"))
    if found.latencies:
        text = f"{_milliseconds(found.latencies['latency_ms'])} a call here"
        if measured := manifest["figures"]["latency_ms"]:
            text += f"; the trial took {_milliseconds(measured)} on {manifest['machine']}"
        lines.append(("latency", text))
    return lines


def _milliseconds(latency: float) -> str:
    """Two digits, since the two timings were not paired."""
    from toolkit.analysis.wording import latency_text

    return f"{latency_text({'latency_ms': latency, 'inconclusive': True})} ms"
