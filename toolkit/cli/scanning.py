"""`opgauge scan`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import MODES
from toolkit.cli.options import BackendOption, DeviceOption, Format, FormatOption, StoreOption
from toolkit.cli.streams import CHECK_FAILED, INTERRUPTED, stdout_to_stderr, tell, write

_FAMILY = "Such as conv3d, instance_norm or fc_add_layer_norm."
_CHECK = "Exit with 1 if an example fails, or if none really ran."
_OUTPUT = "The folder for the case files of failures."
_LINES_IN_A_LOG = 20


def scan(
    family: Annotated[str, Argument(metavar="FAMILY", help=_FAMILY)],
    backend: BackendOption = "eager",
    precision: Annotated[
        str, Option("-p", "--precision", metavar="NAME", help=f"One of {', '.join(PRECISIONS)}.")
    ] = "fp32",
    examples: Annotated[int, Option("-n", "--examples", help="How many to draw.")] = 300,
    mode: Annotated[str, Option(help=f"One of {', '.join(MODES)}.")] = "forward",
    seed: Annotated[int, Option(help="Decides the examples and their data.")] = 0,
    device: DeviceOption = None,
    store: StoreOption = None,
    output: Annotated[str, Option("-o", "--output", metavar="FOLDER", help=_OUTPUT)] = ".",
    layout: FormatOption = Format.table,
    check: Annotated[bool, Option("--check", help=_CHECK)] = False,
    timeout: Annotated[float, Option(help="Seconds after which an example counts as hung.")] = 60,
    shrink_time: Annotated[float, Option(help="The most seconds to shrink failures for.")] = 120,
) -> None:
    """Look for shapes and attributes that a backend gets wrong, and shrink what fails."""
    try:
        with stdout_to_stderr():
            from toolkit.diagnose import scanning

            result = scanning.scan(
                family,
                backend,
                precision,
                examples,
                mode=mode,
                seed=seed,
                device=device,
                store=store,
                output=output,
                timeout=timeout,
                shrink_time=shrink_time,
                progress=sys.stderr.isatty() or _log,
            )
    except KeyboardInterrupt:
        tell("Interrupted. The examples that finished are in the store.")
        raise typer.Exit(INTERRUPTED) from None
    if layout is Format.table:
        write(sys.stdout, f"{result}\n")
    else:
        from toolkit.cli.formats import show

        write(sys.stderr, f"{result}\n")
        show(result.rows, layout)
    if check and not result.ok:
        tell(f"The check failed: {f'{result.failed} failed' if result.ran else 'nothing ran'}.")
        raise typer.Exit(CHECK_FAILED)


def _log(done: int, total: int, label: str) -> None:
    if done == total and label:
        tell(label)
    elif label and done % max(1, total // _LINES_IN_A_LOG) == 0:
        tell(f"{done + 1}/{total} {label}")
