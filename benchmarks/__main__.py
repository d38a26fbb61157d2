"""Run xpcluster and peer libraries on the same inputs, and check the performance targets."""

import argparse
import math
import sys
from statistics import median

from benchmarks import (
    distances,
    hierarchy,
    images,
    many_features,
    methods,
    scaling,
    suites,
    tables,
)
from benchmarks.gpu import command as gpu_command
from benchmarks.measure import measure_implementation

SUITES = {
    **suites.SUITES,
    **images.SUITES,
    "distances": distances.SUITE,
    **many_features.SUITES,
    **hierarchy.SUITES,
    **methods.SUITES,
    **scaling.SUITES,
    "table": tables.SUITE,
}


def main():
    if sys.argv[1:2] == ["gpu"]:
        sys.exit(gpu_command.main(sys.argv[2:]))
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="For a GPU, see `python -m benchmarks gpu --help`.",
    )
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=" ".join(SUITES) + "; by default, all"
    )
    names = parser.parse_args().suites or list(SUITES)
    if unknown_names := set(names) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown_names)}")
    for name in names:
        results = [run_job(job) for job in SUITES[name].jobs]
        for target in SUITES[name].evaluate_targets(results):
            print_target(name, target)


def run_job(job):
    """Print and return {implementation name: Measurement, or None if it cannot run}."""
    print(f"\n{job.title:<52}{'seconds':>9}{'peak MB':>9}{'error':>14}{'ratio':>8}{'threads':>9}")
    result = {}
    for name in job.implementations:
        measurement = result[name] = measure_implementation(job, name)
        if measurement is None:
            print(f"  {name}: not installed, or it failed")
            continue
        ratio = measurement.seconds / next(iter(result.values())).seconds
        print(
            f"  {name:<50}{measurement.seconds:9.4f}{measurement.peak_megabytes or 0:9.0f}"
            f"{median(measurement.errors):14.6g}{ratio:8.1f}{measurement.n_threads:9}",
            flush=True,
        )
    return result


def print_target(suite_name, target):
    description, value, min_value, max_value = target
    bound = f"at least {min_value}" if math.isfinite(min_value) else f"at most {max_value}"
    status = "met" if min_value <= value <= max_value else "MISSED"
    print(f"{status:>6}  {suite_name}: {description}: {value:.3g} ({bound})", flush=True)


if __name__ == "__main__":
    main()
