"""Workloads that call every fused CUDA primitive once, and return the results as NumPy arrays."""

from dataclasses import replace

import numpy as np

import xpcluster as xc
from tests.support.reference import create_rng, make_photo
from xpcluster.algorithms.sampling import draw_row_uniforms, pad_to_buckets
from xpcluster.arrays.context import get_context
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import MembershipTable, MixtureComponents, SamplingPlan
from xpcluster.preprocessing.metrics import METRICS


def run_row_primitives(
    backend, storage_dtype="f4", compute_dtype="f4", n_rows=700, n_features=3, k=5
):
    X = create_rng(0).uniform(0, 200, (n_rows, n_features)).astype(storage_dtype)
    centers = create_rng(1).uniform(0, 200, (k, n_features)).astype(compute_dtype)
    dataset = prepare_dataset(backend(X), create_rng(2).random(n_rows), centers=centers)
    centers = dataset.transform_centers(centers)
    labels, distances = dataset.find_nearest(centers)
    seeding = dataset.create_seeding(pad_to_buckets(dataset, 9999 * dataset.weights))
    results = [labels, distances, seeding.compute_potentials(centers[:4, :])]
    seeding.add_seed(1)
    results.append(seeding.row_potentials)
    results += [*dataset.compute_means(labels, centers), dataset.compute_cluster_costs(centers)]
    results += [
        *dataset.create_assignment(k).update(centers),
        *dataset.label_rows(centers, needs_sums=True),
    ]
    for m in 1.7, 2.0:
        results += dataset.compute_fuzzy_stats(centers, m)[:3]
    results.append(dataset.compute_memberships(centers, 1.7))
    uniforms = draw_row_uniforms(dataset, create_rng(3))
    results += dataset.sample_rows(SamplingPlan(centers, np.full(k, 0.1), 1e5, uniforms, n_rows))
    return [xc.to_numpy(result) for result in results]


def run_mixture_primitives(
    backend, storage_dtype="f4", n_rows=700, n_features=3, k=5, *, is_diagonal=False
):
    rng = create_rng(0)
    dataset = prepare_dataset(backend(rng.uniform(0, 200, (n_rows, n_features)), storage_dtype))
    factors = np.triu(rng.uniform(0.01, 0.02, (k, 1 if is_diagonal else n_features, n_features)))
    components = MixtureComponents(rng.uniform(0, 200, (k, n_features)), factors, rng.random(k))
    results = [
        *dataset.compute_mixture_stats(components),
        *dataset.predict_components(components),
        dataset.compute_responsibilities(components),
    ]
    return [xc.to_numpy(result) for result in results]


def run_pairwise_primitives(backend, dtype):
    X, results = create_rng(0).normal(size=(150, 5)).astype(dtype), []
    for metric in sorted(
        name for name, spec in METRICS.items() if spec.formula and not spec.whitens_rows
    ):
        for feature_weights in None, np.arange(5):
            params = {"p": 3} if metric == "minkowski" else {}
            results.append(
                xc.pairwise_distances(
                    backend(X), backend(X[:9]), metric=metric, w=feature_weights, **params
                )
            )
    fit = xc.kmeans(backend(X), 3, metric="manhattan", max_iter=1)
    return [xc.to_numpy(result) for result in (*results, fit.centers)]


def run_color_primitives(backend, label_dtype="u1"):
    pixels = backend(make_photo(190, 190).reshape(-1, 3))
    primitives = select_primitives(get_context(pixels))
    histogram = primitives.count_colors(pixels, None)
    labels = backend(np.arange(histogram.keys.shape[0]) % 200, label_dtype)
    results = *histogram, primitives.look_up_by_color(pixels, histogram.keys, labels)
    results += (primitives.look_up_palette(pixels[:200, :], labels),)
    return [xc.to_numpy(result) for result in results]


def run_color_cell_merge(backend, dtype="u1"):
    keys = np.unique(create_rng(0).integers(0, 2**24, 3000, np.int32))
    colors = create_rng(1).integers(0, 256, (len(keys), 3))
    dataset = prepare_dataset(backend(colors, dtype), create_rng(2).random(len(keys)))
    return list(replace(dataset, color_keys=backend(keys)).merge_color_cells(600))


def run_postprocessing_primitives(backend, label_dtype="u1", float_dtype="f4"):
    labels = backend(create_rng(0).integers(0, 4, (3, 40, 50)), label_dtype)
    color_indices = backend(create_rng(1).integers(0, 9, labels.size), "i4")
    table = MembershipTable(backend(create_rng(2).random((9, 3)), float_dtype), color_indices)
    primitives = select_primitives(get_context(labels))
    results = (
        primitives.smooth_by_vote(labels, [2, 0, 1], 3),
        primitives.smooth_by_memberships(labels, 3, 33, table),
        primitives.merge_small_regions(labels, 3, 30),
    )
    return [xc.to_numpy(result) for result in results]
