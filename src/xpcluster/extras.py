"""Import errors that name the extra that provides a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the ``with`` block into an error that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this feature requires {error.name}: in xpcluster's checkout, run "
            f'`pip install ".[{extra}]"`'
        ) from error
