"""The primitives as fused `cupyx.jit` kernels, for CuPy arrays.

The primitives that compare rows with centers fall back to their portable forms if there are too
many features for registers, or too many centers for shared memory.
"""

from dataclasses import replace

from xpcluster.kernels.cuda import (
    colors,
    features,
    fuzzy,
    layout,
    lloyd,
    mixture,
    pairs,
    regions,
    seeding,
    smoothing,
    summary,
)
from xpcluster.kernels.portable import PORTABLE

CUDA = replace(
    PORTABLE,
    create_tile_function=pairs.Tiler,
    compute_max_abs=layout.compute_max_abs,
    label_rows=lloyd.label_rows,
    sample_rows=summary.sample_rows,
    merge_color_cells=summary.merge_color_cells,
    find_nearest=lloyd.find_nearest,
    create_assignment=lloyd.Assignment,
    sum_by_label=lloyd.sum_by_label,
    compute_cluster_costs=lloyd.compute_cluster_costs,
    create_seeding=seeding.Seeding,
    compute_fuzzy_stats=fuzzy.compute_fuzzy_stats,
    compute_memberships=fuzzy.compute_memberships,
    compute_mixture_stats=mixture.compute_mixture_stats,
    predict_components=mixture.predict_components,
    compute_responsibilities=mixture.compute_responsibilities,
    count_colors=colors.count_colors,
    look_up_by_color=colors.look_up_by_color,
    look_up_palette=colors.look_up_palette,
    assemble_features=features.assemble_features,
    smooth_by_vote=smoothing.smooth_by_vote,
    smooth_by_memberships=smoothing.smooth_by_memberships,
    merge_small_regions=regions.merge_small_regions,
    max_direct_centers=64,
)
