"""Progress reporting for long-running fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from xpcluster.exceptions import ParameterTypeError
from xpcluster.picklable import Picklable


@dataclass(frozen=True)
class Progress(Picklable):
    """The argument that a ``progress=`` callback receives after each step.

    Attributes
    ----------
    stage : str
        ``"seeding"``, ``"refining"``, ``"k-means"``, ``"fuzzy c-means"``, ``"mixture"``,
        ``"k-Shape"``, ``"DBSCAN"``, ``"choosing k"`` or ``"merging"``; and for a tiled image,
        ``"counting colours"`` or ``"measuring clusters"``.
    step : int
        The number of completed steps in this stage, starting at 1.
    total : int or None
        The total number of steps in this stage, if it is known in advance.
    objective : float or None
        The objective over all rows, in the stages that compute it.
    """

    __module__ = "xpcluster"

    stage: str
    step: int
    total: int | None = None
    objective: float | None = None


ProgressCallback: TypeAlias = Callable[[Progress], object]


def ignore_progress(_: Progress) -> None:
    pass


@contextmanager
def track_progress(progress: bool | ProgressCallback | None) -> Iterator[ProgressCallback]:
    """Yield the callback for a public function's `progress` argument. True shows a progress bar."""
    if callable(progress):
        yield progress
    elif progress is True:
        with _open_progress_bar() as report_progress:
            yield report_progress
    elif progress is None or progress is False:
        yield ignore_progress
    else:
        raise ParameterTypeError("progress", f"must be True, False or a callable, got {progress!r}")


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback]:
    from tqdm.auto import tqdm

    with tqdm(leave=False, unit=" steps") as bar:

        def update_bar(progress: Progress) -> None:
            if progress.step == 1 or not bar.n:
                bar.set_description(progress.stage, refresh=False)
                bar.total = progress.total
                bar.reset()
            postfix = "" if progress.objective is None else f"objective {progress.objective:.6g}"
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(progress.step - bar.n)

        yield update_bar
