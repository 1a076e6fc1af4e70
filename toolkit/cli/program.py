"""Registers the subcommands, and turns their errors into exit codes."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import toolkit
from toolkit.base.errors import UsageError
from toolkit.cli import (
    compare,
    dashboard,
    doctor,
    exchange,
    explaining,
    repairing,
    results,
    scanning,
    sweeping,
    tuning,
    verifying,
)
from toolkit.cli.streams import INTERRUPTED, WRONG_CALL, tell, write

program = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
program.command()(tuning.tune)
program.command()(sweeping.sweep)
program.command()(results.results)
program.command()(dashboard.app)
program.command()(scanning.scan)
program.command()(explaining.explain)
program.command()(repairing.repair)
program.command()(verifying.verify)
program.command()(compare.compare)
program.command()(exchange.export)
program.command("import")(exchange.import_)
program.command()(doctor.doctor)


@program.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Which compiler and precision is fastest for a PyTorch op or model, what does it cost in
    accuracy, and can that measurement be trusted? Start with: opgauge sweep quick
    """
    if version or context.invoked_subcommand is None:
        text = f"opgauge {toolkit.__version__}" if version else context.get_help()
        write(sys.stdout, text + "\n")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, by default the process's own, and return its exit code."""
    try:
        return program(arguments, prog_name="opgauge", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except UsageError as error:
        tell(str(error))
    except Exception as error:
        # The parser's errors come from click or from typer's own copy of it, by typer's version.
        if not hasattr(error, "format_message"):
            raise
        tell(" ".join(error.format_message().split()))
    return WRONG_CALL
