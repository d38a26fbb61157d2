"""The potentials of k-means++."""

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.portable.distances import compute_distance_tile
from xpcluster.kernels.portable.tiles import iterate_chunks


class Seeding:
    """The portable `contracts.Seeding`, and the base class of the fused ones."""

    def __init__(self, block: RowBlock, row_potentials: Array) -> None:
        self._block, self.row_potentials = block, row_potentials

    def compute_potentials(self, candidates: Array) -> Array:
        self._candidates = candidates
        return self._compute_bucket_sums(candidates)

    def add_seed(self, candidate_index: int) -> None:
        self.row_potentials = self._compute_updated_potentials(
            self._candidates[candidate_index : candidate_index + 1, :]
        )

    def _compute_bucket_sums(self, candidates: Array) -> Array:
        """Return the (n_candidates, n_buckets) sums of potentials if each candidate were added."""
        context = self._block.context
        seeds = (candidates[i : i + 1, :] for i in range(candidates.shape[0]))
        bucket_sums = [
            context.xp.sum(
                self._compute_updated_potentials(seed), axis=1, dtype=context.widest_float
            )
            for seed in seeds
        ]
        return context.xp.stack(bucket_sums)

    def _compute_updated_potentials(self, seed: Array) -> Array:
        """Return the (n_buckets, bucket_size) potentials after adding the (1, d) `seed`."""
        seed = self._block.context.transfer(seed)
        block, xp, shape = self._block, self._block.context.xp, self.row_potentials.shape
        seed_potentials = [
            compute_distance_tile(block, chunk.rows, seed)[0, :] * chunk.weights
            for chunk in iterate_chunks(block, 1)
        ]
        n_padding = shape[0] * shape[1] - block.data.shape[0]
        seed_potentials.append(xp.zeros(n_padding, dtype=block.dtype, device=block.context.device))
        return xp.minimum(self.row_potentials, xp.reshape(xp.concat(seed_potentials), shape))
