"""Formatting and printing of the commands' notes and errors."""

import typer

import xpcluster as xc


def print_note(text: str) -> None:
    """Print `text` as one line on standard error."""
    typer.echo(escape_control_characters(text), err=True)


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters, which a file name may contain, by escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def get_user_error_types() -> tuple[type[Exception], ...]:
    """Return the exception types that are reported as a message, without a traceback."""
    return OSError, ValueError, TypeError, MemoryError, ImportError, xc.BackendError


def format_error(error: BaseException) -> str:
    """Return the message to print for `error`. A MemoryError may have no text."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"
