"""GPU benchmarks: measured times, operation counts, and the times that a cost model predicts."""
