"""Validation of output paths, and atomic file writes."""

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def check_output_path(path: FilePath, suffixes: Collection[str] = ()) -> str:
    """Return the lowercase suffix of `path`, or raise if the file could not be written.

    `suffixes` lists the allowed suffixes. If it is empty, any suffix is allowed.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    if suffixes and target.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in one of {' '.join(suffixes)}")
    _check_writable(target)
    return target.suffix.lower()


def check_output_directory(path: FilePath) -> None:
    """Raise unless `path` is a writable directory, or can be created as one."""
    if Path(path).exists() and not Path(path).is_dir():
        raise NotADirectoryError(f"cannot write into {path}: it is a file, not a directory")
    _check_writable(Path(path))


def get_file_identity(path: FilePath) -> object:
    """Return a key that is equal for all paths and links to one file. The file need not exist."""
    target = Path(path)
    if not target.exists():
        return os.path.normcase(target.resolve())
    stat_result = target.stat()
    return stat_result.st_dev, stat_result.st_ino


def check_distinct_paths(inputs: list[tuple[str, Path]], outputs: list[tuple[str, Path]]) -> None:
    """Raise if an output would overwrite an input, another output or an output's directory.

    Each item is (role, path), where the role names the path in the error message.
    """
    roles_by_file = {get_file_identity(path): role for role, path in inputs}
    roles_by_file |= {
        get_file_identity(directory): "an output directory"
        for directory in {path.parent for _, path in outputs}
    }
    for role, path in outputs:
        if (other_role := roles_by_file.get(identity := get_file_identity(path))) is not None:
            raise ValueError(f"{role} would overwrite {other_role}, {path}")
        roles_by_file[identity] = role


@contextmanager
def open_atomic(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the ``with`` block succeeds."""
    target = Path(path).resolve()
    temporary_path = target.with_name(f".xpcluster-{secrets.token_hex(6)}.part")
    try:
        with temporary_path.open("xb+") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _check_writable(target: Path) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no directory {target.parent}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"cannot write {target}: permission denied")
