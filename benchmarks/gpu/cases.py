"""The benchmarked calls, with their targets for an H100."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import xpcluster as xc
from benchmarks.gpu import inputs, peers
from xpcluster.algorithms.gaussians import create_unit_gaussians
from xpcluster.algorithms.mixture_steps import export_log_likelihood
from xpcluster.dataset.factory import prepare_dataset

MILLION = 10**6


@dataclass(frozen=True)
class Case:
    title: str
    #: (xp, n_rows) -> input.
    generate_input: Callable
    #: The number of input rows, or of pixels for an image.
    n_rows: int
    k: int
    #: (input, k) -> `run`. Only ``run(progress)``, which returns the objective, is timed.
    prepare: Callable
    #: The target limits on the number of (device operations, synchronizations).
    max_counts: tuple[int, int] | None = None
    #: Whether each iteration over all rows adds (3, 1) to `max_counts`.
    has_per_step_allowance: bool = False
    max_milliseconds: float | None = None
    #: Whether the time limit is the measured CPU time plus `max_milliseconds`.
    is_relative_to_cpu: bool = False
    #: The other libraries to compare with: name -> a `prepare_*` function of the `peers` module.
    peers: dict[str, Callable] = field(default_factory=dict)
    #: If set, the input is a NumPy array, and `prepare` also receives ``device="cuda"``.
    has_host_input: bool = False


def prepare_segment(image, k, **options):
    return lambda progress: xc.segment(image, k, progress=progress, **options).inertia


def prepare_apply(image, k):
    # Fitted on the host, so that every device applies the same model.
    model = xc.segment(xc.to_numpy(image[::8, ::8, :]), k).model
    return lambda _: model.apply(image).inertia


def prepare_kmeans(X, k):
    return lambda progress: xc.kmeans(X, k, progress=progress).inertia


def prepare_lloyd_step(X, k):
    dataset, centers = _prepare_step(X, k)
    assignment = dataset.create_assignment(k)

    def run_step(_):
        nonlocal centers  # With unchanged centers, the CPU's bounds would skip every row.
        stats = assignment.update(centers)
        centers = stats.means
        return dataset.scaling.unscale_objective(stats.objective)

    return run_step


def prepare_fuzzy_step(X, k):
    dataset, centers = _prepare_step(X, k)
    unscale_objective = dataset.scaling.unscale_objective
    return lambda _: unscale_objective(dataset.compute_fuzzy_stats(centers, 2.0).objective)


def prepare_mixture_step(X, k):
    dataset, centers = _prepare_step(X, k)
    gaussians = create_unit_gaussians("full", *centers.shape)
    components = gaussians.to_dataset_components(dataset, centers)

    def run_step(_):
        stats = dataset.compute_mixture_stats(components)
        return export_log_likelihood(dataset, stats.log_likelihood)

    return run_step


def _prepare_step(X, k):
    dataset = prepare_dataset(X)
    return dataset, dataset.take_rows(list(range(k)))


def _create_torch_fit(run_step):
    return {f"PyTorch ({peers.N_FIT_STEPS} steps)": partial(peers.prepare_torch_fit, run_step)}


def _create_torch_step(run_step):
    return {"PyTorch": partial(peers.prepare_torch_step, run_step)}


_TORCH_KMEANS = _create_torch_fit(peers.run_torch_lloyd_step)
_KMEANS_PEERS = {
    **_TORCH_KMEANS,
    f"flashlib ({peers.N_FIT_STEPS} steps)": partial(
        peers.prepare_flashlib_steps, peers.N_FIT_STEPS
    ),
    "cuML": peers.prepare_cuml_fit,
}


def _create_segment_case(megapixels, k=16, generate_input=inputs.generate_photo, **fields):
    options, description = fields.pop("options", {}), fields.pop("description", "uint8")
    title = f"segment, {megapixels} MP {description}, k = {k}"
    title += "".join(f", {name}={value}" for name, value in options.items())
    prepare = partial(prepare_segment, **options)
    return Case(title, generate_input, megapixels * MILLION, k, prepare, **fields)


def _create_step_case(method, millions, k, prepare, **fields):
    title = f"one {method} step, {millions}M x 3, k = {k}"
    return Case(title, inputs.generate_rows, millions * MILLION, k, prepare, (3, 1), **fields)


#: Cases with the same input are adjacent, so that the cached input is reused.
CASES = [
    _create_segment_case(100, max_counts=(120, 30), max_milliseconds=10, peers=_TORCH_KMEANS),
    *(
        _create_segment_case(
            100,
            options={"method": method},
            max_counts=(120, 30),
            has_per_step_allowance=True,
            max_milliseconds=max_milliseconds,
            peers=_create_torch_fit(run_step),
        )
        for method, max_milliseconds, run_step in [
            ("fuzzy", 15, peers.run_torch_fuzzy_step),
            ("gmm", 25, peers.run_torch_mixture_step),
        ]
    ),
    _create_segment_case(100, description='host array, device="cuda"', has_host_input=True),
    *(
        Case(
            f"Model.apply, {megapixels} MP uint8, k = {k}",
            inputs.generate_photo,
            megapixels * MILLION,
            k,
            prepare_apply,
            max_counts=(8, 2),
            max_milliseconds=max_milliseconds,
            peers={"PyTorch": peers.prepare_torch_apply},
        )
        for megapixels, k, max_milliseconds in [(100, 16, 1.5), (2, 8, 0.4)]
    ),
    _create_segment_case(2, 8, max_counts=(120, 30), max_milliseconds=8, peers=_TORCH_KMEANS),
    *(
        _create_segment_case(
            25,
            generate_input=generate_input,
            description=description,
            max_counts=(60, 15),
            has_per_step_allowance=True,
            max_milliseconds=25,
            peers=_TORCH_KMEANS,
        )
        for description, generate_input in [
            ("of six uint16 bands", inputs.generate_bands),
            ("float32", inputs.generate_float_photo),
        ]
    ),
    *(
        _create_segment_case(
            16,
            options=options,
            max_counts=(150, 30),
            has_per_step_allowance=True,
            max_milliseconds=25,
        )
        for options in [{"spatial": 0.5}, {"smooth": 5}, {"min_size": 50}]
    ),
    _create_step_case(
        "Lloyd",
        100,
        16,
        prepare_lloyd_step,
        max_milliseconds=1,
        peers=_create_torch_step(peers.run_torch_lloyd_step)
        | {"flashlib": partial(peers.prepare_flashlib_steps, 1)},
    ),
    _create_step_case(
        "fuzzy",
        100,
        16,
        prepare_fuzzy_step,
        max_milliseconds=3,
        peers=_create_torch_step(peers.run_torch_fuzzy_step),
    ),
    _create_step_case(
        "mixture",
        10,
        8,
        prepare_mixture_step,
        max_milliseconds=0.6,
        peers=_create_torch_step(peers.run_torch_mixture_step),
    ),
    Case(
        "kmeans, 10M x 3, k = 16",
        inputs.generate_rows,
        10 * MILLION,
        16,
        prepare_kmeans,
        max_counts=(60, 15),
        has_per_step_allowance=True,
        max_milliseconds=15,
        peers=_KMEANS_PEERS,
    ),
    Case(
        "kmeans, 10,000 x 8, k = 8",
        partial(inputs.generate_rows, n_features=8),
        10_000,
        8,
        prepare_kmeans,
        max_counts=(60, 15),
        has_per_step_allowance=True,
        max_milliseconds=2,
        is_relative_to_cpu=True,
        peers=_KMEANS_PEERS,
    ),
]
