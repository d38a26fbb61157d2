"""Other GPU libraries. ``prepare(data, k)`` returns a function that returns its objective or None.

Each `prepare_*` function imports its library, and raises `ImportError` if it is not installed.
"""

import math

import numpy as np

#: A PyTorch fit runs this many iterations from random rows, with no test for convergence.
N_FIT_STEPS = 10
_ROWS_PER_CHUNK = 2**22


def prepare_torch_step(run_step, data, k):
    import torch

    X = torch.from_dlpack(data)
    return lambda: float(run_step(torch, X, X[:k])[0])


def prepare_torch_fit(run_step, data, k):
    """Return a function that runs `N_FIT_STEPS` steps, and returns the k-means objective.

    For other methods it returns None, because their objectives are not comparable with the inertia
    that `segment` reports.
    """
    import torch

    tensor = torch.from_dlpack(data)

    def fit():
        X = tensor.reshape(-1, tensor.shape[-1]).float()
        state = [X[np.random.default_rng(0).integers(len(X), size=k)]]
        for _ in range(N_FIT_STEPS):
            objective, *state = run_step(torch, X, *state)
        return float(objective) if run_step is run_torch_lloyd_step else None

    return fit


def prepare_torch_apply(data, k):
    import torch

    pixels = torch.from_dlpack(data).reshape(-1, data.shape[-1])
    centers = pixels[:: len(pixels) // k][:k].float()

    def assign_pixels():
        chunks = pixels.split(_ROWS_PER_CHUNK)
        torch.cat([torch.cdist(chunk.float(), centers).argmin(1) for chunk in chunks])

    return assign_pixels


def run_torch_lloyd_step(torch, X, centers):
    objective, sums, counts = 0, torch.zeros_like(centers), 0
    for rows in X.split(_ROWS_PER_CHUNK):
        distances, labels = torch.cdist(rows, centers).min(1)
        objective += distances.square().sum()
        sums += torch.zeros_like(centers).index_add_(0, labels, rows)
        counts += torch.bincount(labels, minlength=len(centers))
    return objective, sums / counts.clamp(min=1)[:, None]


def run_torch_fuzzy_step(torch, X, centers):
    """Run a step with m = 2."""
    objective, sums, masses = 0, 0, 0
    for rows in X.split(_ROWS_PER_CHUNK):
        distances = torch.cdist(rows, centers).square().clamp(min=1e-12)
        weights = torch.nn.functional.normalize(1 / distances, p=1).square()
        objective += (weights * distances).sum()
        sums += weights.T @ rows
        masses += weights.sum(0)
    return objective, sums / masses[:, None]


def run_torch_mixture_step(torch, X, centers, covariances=None, proportions=None):
    """Run a step with full covariances. The defaults are unit Gaussians in equal proportions."""
    (k, n_features), log_likelihood, masses, sums, moments = centers.shape, 0, 0, 0, 0
    identity = torch.eye(n_features, device=X.device)
    if covariances is None:
        covariances, proportions = identity.expand(k, -1, -1), X.new_full((k,), 1 / k)
    factors = torch.linalg.inv(torch.linalg.cholesky_ex(covariances).L).mT
    log_constants = proportions.log() + factors.diagonal(dim1=1, dim2=2).log().sum(1)
    log_constants -= n_features / 2 * math.log(2 * math.pi)
    for rows in X.split(_ROWS_PER_CHUNK):
        offsets = rows - centers[:, None]
        log_densities = log_constants[:, None] - (offsets @ factors).square().sum(2) / 2
        log_likelihood += log_densities.logsumexp(0).sum()
        weights = log_densities.softmax(0)[..., None]
        masses += weights.sum(1)
        sums += (weighted := weights * offsets).sum(1)
        moments += (weighted[..., None] * offsets[:, :, None]).sum(1)
    shifts = sums / masses.clamp(min=1e-6)
    covariances = moments / masses.clamp(min=1e-6)[..., None] - shifts[..., None] * shifts[:, None]
    return log_likelihood, centers + shifts, covariances + 0.1 * identity, masses[:, 0] / len(X)


def prepare_flashlib_steps(n_steps, data, k):
    import torch
    from flashlib import flash_kmeans

    X = torch.from_dlpack(data)

    def run_steps():
        flash_kmeans(X, k, max_iters=n_steps, init_centroids=X[:k].clone(), backend="triton")

    return run_steps


def prepare_cuml_fit(data, k):
    from cuml import KMeans

    return lambda: float(KMeans(n_clusters=k, n_init=1, random_state=0).fit(data).inertia_)
