"""The primitives written against the array API only, in chunks that bound their memory use."""

from xpcluster.kernels.contracts import Primitives
from xpcluster.kernels.portable import (
    colors,
    distances,
    fuzzy,
    layout,
    lloyd,
    medians,
    merging,
    mixture,
    pairs,
    seeding,
    sums,
)

PORTABLE = Primitives(
    map_slices=lambda task, slices: [task(row_slice) for row_slice in slices],
    compute_max_abs=layout.compute_max_abs,
    convert_to_c_order=layout.convert_to_c_order,
    create_tiler=pairs.Tiler,
    compute_distances=distances.compute_distances,
    find_nearest=distances.find_nearest,
    create_assignment=lloyd.Assignment,
    sum_by_label=sums.sum_by_label,
    compute_cluster_costs=lloyd.compute_cluster_costs,
    find_median_bounds=medians.find_median_bounds,
    create_seeding=seeding.Seeding,
    compute_fuzzy_stats=fuzzy.compute_fuzzy_stats,
    compute_memberships=fuzzy.compute_memberships,
    compute_mixture_stats=mixture.compute_mixture_stats,
    predict_components=mixture.predict_components,
    compute_responsibilities=mixture.compute_responsibilities,
    count_colors=colors.count_colors,
    look_up_colors=colors.look_up_colors,
    find_nearest_indexed=lambda _: None,
    create_point_search=lambda *_: None,
    create_matrix_search=lambda *_: None,
    create_neighborhoods=lambda *_: None,
    create_matrix_clusters=merging.MatrixClusters,
    create_center_merge_loop=merging.create_center_merge_loop,
)
