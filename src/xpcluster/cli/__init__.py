"""The command-line interface. It only parses arguments, calls the library and prints results."""

import io
import logging
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

import xpcluster
from xpcluster.cli import compare, info, segment, table, tree
from xpcluster.cli.terminal import format_error, get_user_error_types, print_note

# Typer does not export this class, and its module depends on the Typer version.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("segment")(segment.segment_images)
app.command("table")(table.cluster_table)
app.command("tree")(tree.build_tree)
app.command("compare")(compare.print_comparison)
app.command("info")(info.print_info)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fast clustering and color segmentation."""
    if version or context.invoked_subcommand is None:
        typer.echo(xpcluster.__version__ if version else context.get_help())
        raise typer.Exit


def main() -> None:
    """Run a command, and report any user error as one line on standard error."""
    logger = logging.getLogger("xpcluster")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # File, row and column names may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_note(f"warning: {message}")
    # SystemExit unwinds the stack, which removes temporary output files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        exit_code = app(prog_name="xpcluster", standalone_mode=False)
    except _UsageError as error:
        print_note(f"error: {error.format_message()}")
        exit_code = 2
    except get_user_error_types() as error:
        print_note(f"error: {format_error(error)}")
        exit_code = 1
    sys.exit(exit_code)
