"""Fused Numba implementations of the primitives, for NumPy arrays."""

from functools import partial

from xpcluster.kernels.contracts import Primitives
from xpcluster.kernels.cpu import (
    centers,
    colors,
    distances,
    fuzzy,
    layout,
    lloyd,
    lloyd_batch,
    matrix,
    medians,
    mixture,
    pairs,
    precomputed_search,
    radius,
    seeding,
    smoothing,
    summary,
    tree_nearest,
    tree_search,
    yinyang,
)
from xpcluster.kernels.jit import threads
from xpcluster.kernels.portable.features import assemble_features
from xpcluster.kernels.portable.lloyd import label_rows
from xpcluster.kernels.portable.regions import merge_small_regions
from xpcluster.kernels.portable.smoothing import smooth_by_memberships
from xpcluster.kernels.portable.summary import sample_rows

CPU = Primitives(
    map_slices=threads.map_slices,
    compute_max_abs=layout.compute_max_abs,
    convert_to_c_order=layout.convert_to_c_order,
    create_tile_function=pairs.DistanceTiler,
    compute_distances=distances.compute_distances,
    find_nearest=distances.find_nearest,
    label_rows=partial(
        label_rows, find_nearest=distances.find_nearest, sum_by_label=lloyd.sum_by_label
    ),
    run_lloyd_batch=lloyd_batch.run_lloyd_batch,
    sample_rows=partial(
        sample_rows, find_nearest=distances.find_nearest, map_slices=threads.map_slices
    ),
    merge_color_cells=summary.merge_color_cells,
    create_assignment=yinyang.create_assignment,
    sum_by_label=lloyd.sum_by_label,
    compute_cluster_costs=lloyd.compute_cluster_costs,
    find_median_bounds=medians.find_median_bounds,
    create_seeding=seeding.create_seeding,
    compute_fuzzy_stats=fuzzy.compute_fuzzy_stats,
    compute_memberships=fuzzy.compute_memberships,
    compute_mixture_stats=mixture.compute_mixture_stats,
    predict_components=mixture.predict_components,
    compute_responsibilities=mixture.compute_responsibilities,
    count_colors=colors.count_colors,
    look_up_by_color=colors.look_up_by_color,
    look_up_palette=colors.look_up_palette,
    assemble_features=partial(assemble_features, map_slices=threads.map_slices),
    smooth_by_vote=smoothing.smooth_by_vote,
    smooth_by_memberships=partial(smooth_by_memberships, map_slices=threads.map_slices),
    merge_small_regions=merge_small_regions,
    find_nearest_in_tree=tree_nearest.find_nearest_in_tree,
    create_point_search=tree_search.create_point_search,
    create_matrix_search=precomputed_search.PrecomputedSearch,
    create_neighborhoods=radius.create_neighborhoods,
    create_matrix_clusters=matrix.MatrixClusters,
    create_center_merge_loop=centers.create_center_merge_loop,
    merges_on_host=True,
)
