"""``xpcluster table`` on a large CSV file, compared with reading and writing it in pandas."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import measure_median_seconds
from benchmarks.suites import Suite, Target


def _evaluate_targets(_):
    """Time the entire xpcluster process. The time for pandas excludes process startup."""
    import pandas

    rng, targets = np.random.default_rng(0), []
    X = rng.normal(size=(10**6, 10)) + 4 * rng.normal(size=(6, 10))[rng.integers(6, size=10**6)]
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "in.csv"), Path(directory, "out.csv")
        command = [sys.executable, "-m", "xpcluster", "table", input_path]
        command += ["-k", "6", "-o", output_path]
        for precision, values in {"full precision": X, "3 decimals": X.round(3)}.items():
            pandas.DataFrame(values, columns=list("abcdefghij")).to_csv(input_path, index=False)
            subprocess.run(command, check=True, capture_output=True)
            seconds = measure_median_seconds(
                subprocess.run, command, check=True, capture_output=True
            )
            peer_seconds = measure_median_seconds(
                lambda: pandas.read_csv(input_path).to_csv(output_path, index=False)
            )
            description = (
                f"1M x 10, {precision}: {seconds:.1f} s, relative to {peer_seconds:.1f} s in pandas"
            )
            targets.append(Target(description, seconds / peer_seconds, max_value=2))
    return targets


SUITE = Suite([], _evaluate_targets)
