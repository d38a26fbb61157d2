"""Distance matrices, computed tile by tile."""
