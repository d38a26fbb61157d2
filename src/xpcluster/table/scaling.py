"""Feature scaling for tables."""

from dataclasses import dataclass

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.arrays.options import check_choice
from xpcluster.preprocessing.moments import compute_cluster_means, compute_mean_and_std
from xpcluster.table.read import Table

SCALES = ("standard", "log", "share", "none")


@dataclass(frozen=True, eq=False)
class ScaledTable:
    """A table, its scaled values, and the parameters that invert the scaling."""

    #: The input table, without the rows that cannot be scaled.
    table: Table
    values: Array
    #: The scaling method, one of `SCALES`. With x = `table.values`, "standard" gives
    #: ``(x - means) / stds``, and "log" gives ``(log(x + log_offsets) - means) / stds``.
    scale: str
    means: Array = 0.0
    stds: Array = 1.0
    log_offsets: Array = 0.0

    def unscale_centers(self, centers: Array, labels: Array) -> Array:
        """Return `centers`, of shape (k, n_columns), in the units of the file.

        The "share" scale divides each row by its sum, so each center is multiplied by the mean row
        sum of its cluster. `labels`, of shape (n_rows,), assigns the rows to clusters.
        """
        if self.scale == "share":
            row_sums = self.table.values.sum(axis=1, keepdims=True)
            return centers * np.nan_to_num(compute_cluster_means(row_sums, labels, len(centers)))
        centers = centers * self.stds + self.means
        return np.exp(centers) - self.log_offsets if self.scale == "log" else centers


def scale_table(table: Table, scale: str) -> ScaledTable:
    """Scale the values of `table` with the method `scale`, which is one of `SCALES`."""
    if check_choice("scale", scale, SCALES) == "none":
        return ScaledTable(table, table.values, scale)
    if scale != "standard" and (table.values < 0).any():
        row, column = np.argwhere(table.values < 0)[0]
        raise ValueError(
            f"scale={scale!r} requires non-negative values, got {table.values[row, column]:g} "
            f"in row {table.names[row]!r} of column {table.columns[column]!r}"
        )
    if scale == "share":
        if len(table.columns) < 2:
            raise ValueError(f"scale='share' requires at least 2 columns, got {len(table.columns)}")
        table = table.without(~table.values.any(axis=1), "with a sum of 0")
        return ScaledTable(table, table.values / table.values.sum(axis=1, keepdims=True), scale)
    values, log_offsets = table.values, 0.0
    if scale == "log":  # A column that contains zeros is offset by its smallest positive value.
        min_positive = values.min(axis=0, where=values > 0, initial=values.max() or 1)
        log_offsets = np.where((values == 0).any(axis=0), min_positive, 0)  # type: ignore[assignment]
        values = np.log(values + log_offsets)
    means, stds = compute_mean_and_std(HOST, values)
    stds[stds == 0] = 1
    return ScaledTable(table, (values - means) / stds, scale, means, stds, log_offsets)
