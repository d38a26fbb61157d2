"""Every fused primitive against its portable form, and the portable form against NumPy."""

import inspect
import itertools
import pkgutil
from collections import Counter
from importlib import import_module

import numpy as np
import pytest
from scipy import special, stats

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_squared_distances,
    create_rng,
    make_photo,
    make_weights,
)
from xpcluster import formulas
from xpcluster.algorithms.sampling import pad_to_buckets
from xpcluster.arrays.context import get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.formulas.metrics import make_accumulator, squared_difference
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import MixtureComponents
from xpcluster.kernels.portable import PORTABLE

# (n_rows, n_features, k): one row, row counts near the sizes of a SIMD batch and a CUDA thread
# block, and many features or centers.
SHAPES = [
    (1, 1, 1),
    (63, 2, 3),
    (65, 3, 1),
    (257, 4, 17),
    (1001, 5, 7),
    (130, 33, 5),
    (300, 270, 3),
    (700, 41, 70),
    (1100, 3, 1000),
    (70_001, 3, 16),
]


@pytest.fixture(params=SHAPES, ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=["float32", "float64", "uint8", "uint16", "int16"])
def dtype(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["unweighted", "weighted"])
def paired_inputs(request, fused_backend, shape, dtype):
    """Return two (dataset, centers) pairs of equal values, with fused and portable primitives.

    The values are small integers, which produce ties and exact sums.
    """
    (n_rows, n_features, k), rng = shape, create_rng(0)
    X = (rng.integers(0, 40, (n_rows, n_features)) - 9 * (dtype == "int16")).astype(dtype)
    weights = np.r_[1, rng.integers(0, 4, n_rows - 1)] if request.param else None
    centers = rng.integers(0, 80, (k, n_features)) / 2
    fused = prepare_dataset(fused_backend(X), weights)
    with xc.config(kernels="portable"):
        portable = prepare_dataset(X, weights)
    assert fused.primitives is not portable.primitives
    return [(dataset, dataset.transform_centers(centers)) for dataset in (fused, portable)]


def assert_fused_matches_portable(paired_inputs, compute_results, n_epsilons=0):
    """Compare the results within `n_epsilons` times the machine epsilon of the float dtype."""
    fused_inputs, portable_inputs = paired_inputs
    tolerance = n_epsilons * np.finfo(portable_inputs[0].dtype).eps
    results = compute_results(*fused_inputs), compute_results(*portable_inputs)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


def test_distances_and_nearest_match_portable(paired_inputs):
    def compute_results(dataset, centers):
        return [dataset.compute_distances(centers), *dataset.find_nearest(centers)]

    assert_fused_matches_portable(paired_inputs, compute_results)


def test_sums_and_costs_match_portable(paired_inputs):
    def compute_results(dataset, centers):
        return [
            *dataset.compute_means(dataset.find_nearest(centers)[0], centers),
            dataset.compute_cluster_costs(centers),
        ]

    assert_fused_matches_portable(paired_inputs, compute_results, n_epsilons=8)


def test_lloyd_steps_match_portable(paired_inputs):
    def compute_results(dataset, centers):
        assignment, results = dataset.create_assignment(centers.shape[0]), []
        for shift in 0, 0.5, 3, 3:
            means, masses, *scalars = assignment.update(centers + shift)
            is_nonempty = xc.to_numpy(masses) > 0
            results += [xc.to_numpy(x).copy() for x in (masses, *scalars, assignment.labels)]
            results.append(xc.to_numpy(means)[is_nonempty])
        return [*results, xc.to_numpy(assignment.compute_exact_means())[is_nonempty]]

    assert_fused_matches_portable(paired_inputs, compute_results, n_epsilons=32)


def test_potentials_match_portable(paired_inputs):
    def compute_results(dataset, centers):
        seeding = dataset.create_seeding(pad_to_buckets(dataset, 7000 * dataset.weights))
        k, results = centers.shape[0], []
        for first_candidate in range(min(k, 3)):
            results.append(
                seeding.compute_potentials(
                    centers[first_candidate : min(first_candidate + 9, k), :]
                )
            )
            seeding.add_seed(min(first_candidate, k - first_candidate - 1))
        return [*results, seeding.row_potentials]

    assert_fused_matches_portable(paired_inputs, compute_results, n_epsilons=8)


@pytest.mark.parametrize("m", [2.0, 1.3, 3.0])
def test_fuzzy_stats_and_memberships_match_portable(paired_inputs, m):
    def compute_results(dataset, centers):
        return [
            *dataset.compute_fuzzy_stats(centers, m)[:3],
            dataset.compute_memberships(centers, m),
        ]

    assert_fused_matches_portable(paired_inputs, compute_results, n_epsilons=100)


@pytest.mark.parametrize("n_features", [3, 40])
def test_nearest_matches_numpy(backend, n_features):
    """At offsets of +-3000, GEMM-based distances alone would mislabel about half of the rows."""
    X = (
        create_rng(0).normal(size=(300, n_features)) + 3000 * (-1) ** np.arange(300)[:, None]
    ).astype("f4")
    dataset = prepare_dataset(backend(X))
    labels, distances = dataset.find_nearest(dataset.transform_centers(X[:6]))
    expected = compute_squared_distances(X, X[:6])
    assert_equal(labels, expected.argmin(axis=1))
    assert_close(distances, expected.min(axis=1), rtol=1e-5)


@pytest.mark.parametrize("k", [5, 300])
def test_means_match_numpy(backend, k):
    X, labels = create_rng(0).normal(size=(900, 2)).astype("f4"), create_rng(1).permutation(900) % k
    dataset = prepare_dataset(backend(X))
    means, masses = dataset.compute_means(
        dataset.context.transfer(labels.astype("i4")), dataset.take_rows([0] * k)
    )
    assert_equal(masses, np.bincount(labels))
    assert_close(means, [X[labels == i].mean(axis=0) for i in range(k)], atol=1e-6)


def check_label_rows(backend, n_features, k):
    rng = create_rng(0)
    X, weights = rng.integers(0, 40, (700, n_features)), make_weights(700)
    centers = (rng.integers(0, 80, (k, n_features)) / 2).astype("f4")
    dataset = prepare_dataset(backend(X, "f4"), weights)
    distances = compute_squared_distances(X, centers)
    labels = distances.argmin(axis=1)
    for needs_sums in False, True:
        labeled = dataset.label_rows(centers, needs_sums=needs_sums)
        assert get_context(labeled.labels) == dataset.context
        assert_equal(labeled.labels, labels)
        assert labeled.objective == pytest.approx(weights @ distances.min(axis=1), rel=1e-6)
    assert type(labeled.sums) is np.ndarray
    offsets = np.c_[X - centers[labels], np.ones(len(X))]
    assert_equal(labeled.sums, np.eye(k)[labels].T * weights @ offsets)


@pytest.mark.parametrize(("n_features", "k"), [(3, 1), (3, 256), (3, 257), (17, 5)])
def test_label_rows_matches_numpy(kernel_backend, n_features, k):
    check_label_rows(kernel_backend, n_features, k)


def test_label_rows_matches_numpy_on_every_backend(backend):
    check_label_rows(backend, 3, 5)


@pytest.mark.parametrize(
    ("n_features", "k", "is_diagonal"),
    # On CUDA, the scores of 40 components do not fit in shared memory, and the moments of 9
    # features with full covariances do not fit in registers.
    [(1, 1, False), (3, 5, False), (3, 5, True), (8, 40, False), (9, 2, False), (2, 130, True)],
)
def test_mixture_primitives_match_scipy(kernel_backend, n_features, k, is_diagonal):
    rng = create_rng(0)
    X, weights = rng.normal(size=(700, n_features)), make_weights(700)
    centers, proportions = rng.normal(size=(k, n_features)), rng.dirichlet(np.ones(k))
    factor_diagonals = rng.uniform(0.5, 2, (k, 1, n_features))
    precision_factors = factor_diagonals * np.eye(n_features)
    if not is_diagonal:
        precision_factors += np.triu(rng.normal(0, 0.3, precision_factors.shape), 1)
    log_constants = np.log(proportions * (factor_diagonals / np.sqrt(2 * np.pi)).prod(axis=(1, 2)))
    components = MixtureComponents(
        centers, factor_diagonals if is_diagonal else precision_factors, log_constants
    )
    gaussians = map(
        stats.multivariate_normal, centers, np.linalg.inv(precision_factors @ precision_factors.mT)
    )
    log_joint = np.log(proportions) + np.column_stack(
        [gaussian.logpdf(X) for gaussian in gaussians]
    )
    responsibilities = special.softmax(log_joint, axis=1)
    log_densities = special.logsumexp(log_joint, axis=1)

    dataset = prepare_dataset(kernel_backend(X), weights)
    actual_labels, actual_log_densities = dataset.predict_components(components)
    assert_equal(actual_labels, log_joint.argmax(axis=1))
    assert_close(actual_log_densities, log_densities, atol=1e-12)
    assert_close(dataset.compute_responsibilities(components), responsibilities, atol=1e-12)
    weighted_responsibilities, offsets = responsibilities * weights[:, None], X[:, None] - centers
    moments = np.einsum("nk,nki,nkj->kij", weighted_responsibilities, offsets, offsets)
    expected_stats = (
        weighted_responsibilities.sum(axis=0),
        np.einsum("nk,nki->ki", weighted_responsibilities, offsets),
        moments.diagonal(axis1=1, axis2=2)[:, None] if is_diagonal else moments,
        weights @ log_densities,
    )
    actual_stats = dataset.compute_mixture_stats(components)
    for actual, expected in zip(actual_stats, expected_stats, strict=True):
        assert_close(actual, expected, atol=1e-10)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("size", [1, 129, 270_001])
def test_max_abs_finds_extreme_values_at_any_index(kernel_backend, size, dtype):
    values = create_rng(0).uniform(-1, 1, (size, 1)).astype(dtype)
    context = get_context(kernel_backend(values))
    compute_max_abs = select_primitives(context).compute_max_abs
    assert compute_max_abs(context, kernel_backend(values)) == np.abs(values).max()
    assert compute_max_abs(context, kernel_backend(values[:0])) == 0
    extremes = 2, -np.finfo(dtype).max, np.inf, -np.inf, np.nan
    for index, extreme in itertools.product({0, size // 3, size - 1}, extremes):
        modified = values.copy()
        modified[index] = extreme
        expected = np.inf if np.isnan(extreme) else abs(extreme)
        assert compute_max_abs(context, kernel_backend(modified)) == expected


def check_color_primitives(backend, pixels, opacity):
    context = select_compute_context(get_context(backend(pixels)))
    primitives, device_pixels = select_primitives(context), context.transfer(pixels)
    histogram = primitives.count_colors(
        device_pixels, None if opacity is None else context.transfer(opacity)
    )
    weights = np.ones(len(pixels)) if opacity is None else opacity
    # Colors are compared as base-256 integers.
    is_visible, channel_multipliers = weights > 0, 256 ** np.arange(pixels.shape[1])
    expected_packed_colors, color_indices = np.unique(
        pixels[is_visible] @ channel_multipliers, return_inverse=True
    )
    actual_packed_colors = xc.to_numpy(histogram.colors) @ channel_multipliers
    assert_equal(np.sort(actual_packed_colors), expected_packed_colors)
    assert_equal(
        xc.to_numpy(histogram.counts)[actual_packed_colors.argsort()],
        np.bincount(color_indices, weights[is_visible]),
    )
    assert_equal(histogram.keys, PORTABLE.count_colors(pixels, opacity).keys)
    value_per_color = context.transfer((actual_packed_colors % 251).astype(np.uint8))
    value_per_pixel = xc.to_numpy(
        primitives.look_up_by_color(device_pixels, histogram.keys, value_per_color)
    )
    assert_equal(value_per_pixel[is_visible], pixels[is_visible] @ channel_multipliers % 251)
    palette, labels = pixels[:7], value_per_pixel % len(pixels[:7])
    rendered = primitives.look_up_palette(context.transfer(palette), context.transfer(labels))
    assert_equal(xc.to_numpy(rendered), palette[labels])


@pytest.mark.parametrize("has_opacity", [False, True])
@pytest.mark.parametrize("n_channels", [1, 2, 3])
@pytest.mark.parametrize("side_length", [1, 33, 191, 1031])
def test_color_counts_and_lookup_match_numpy(kernel_backend, side_length, n_channels, has_opacity):
    pixels = make_photo(side_length, side_length, n_channels).reshape(-1, n_channels)
    pixels[-1], pixels[0] = 0, 255
    opacity = create_rng(0).choice(np.uint8([0, 1, 200, 255]), len(pixels))
    opacity[0] = 255
    check_color_primitives(kernel_backend, pixels, opacity if has_opacity else None)


def test_color_primitives_on_every_backend(backend):
    pixels = make_photo(730, 730).reshape(-1, 3) // 8 * 8
    check_color_primitives(
        backend, pixels, create_rng(0).integers(0, 256, len(pixels), dtype=np.uint8)
    )


@pytest.mark.parametrize("occupancy", ["none", "edges", "dense"])
def test_cuda_compaction_matches_numpy(fused_backend, occupancy):
    if fused_backend.library == "numpy":
        pytest.skip("compaction is a separate step only on CUDA")
    from xpcluster.kernels.cuda.compaction import compact_color_table

    table = np.zeros(2**15, np.uint32)
    if occupancy == "edges":
        # Keys at the boundaries of a thread's range, a thread block's range and the table.
        table[[0, 63, 64, 8191, 8192, -1]] = 1, 2, 3, 4, 5, 2**32 - 1
    elif occupancy == "dense":
        table[100:20_000] = create_rng(0).integers(0, 50, 19_900)
    histogram, keys = compact_color_table(fused_backend(table), 3), np.flatnonzero(table)
    assert_equal(histogram.keys, keys)
    assert_equal(histogram.counts, table[keys])
    # Bit 3 * i + channel of a key is bit i of that channel.
    bits = (keys[:, None, None] >> np.arange(24).reshape(8, 3)) & 1
    assert_equal(histogram.colors, 2 ** np.arange(8) @ bits)


def test_color_counts_beyond_32_bits_do_not_overflow(kernel_backend):
    n_pixels = 17_000_000
    pixels = kernel_backend(np.full((n_pixels, 1), 7, np.uint8))
    opacity = kernel_backend(np.full(n_pixels, 255, np.uint8))
    histogram = select_primitives(get_context(pixels)).count_colors(pixels, opacity)
    assert_equal(histogram.counts, [255 * n_pixels])


def test_formula_names_are_unique():
    """Formulas with the same `__name__` would load each other's kernels from the Numba cache."""
    formula_functions = {
        make_accumulator(*flags) for flags in itertools.product([False, True], repeat=3)
    }
    for module_info in pkgutil.iter_modules(formulas.__path__, f"{formulas.__name__}."):
        for _, function in inspect.getmembers(import_module(module_info.name), inspect.isfunction):
            if list(inspect.signature(function).parameters) == ["xp"]:
                formula_functions.add(function)
    assert squared_difference in formula_functions
    name_counts = Counter(formula.__name__ for formula in formula_functions)
    assert [name for name, count in name_counts.items() if count > 1] == []
