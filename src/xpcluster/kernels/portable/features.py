"""The pixels' feature matrix: standardized colors, followed by weighted positions."""

from xpcluster.arrays.context import Array, get_context
from xpcluster.formulas.features import standard_score
from xpcluster.kernels.contracts import FeatureInputs, SliceMapper, map_slices_serially


def assemble_features(
    inputs: FeatureInputs, map_slices: SliceMapper = map_slices_serially
) -> Array:
    colors, standardization, positions, position_weight, dtype = inputs
    context = get_context(colors)
    xp, max_value = context.xp, float(context.xp.finfo(dtype).max)
    out = xp.empty(inputs.result_shape, dtype=dtype, device=context.device)
    if standardization is not None:
        offsets, scales = (context.transfer(row, context.widest_float) for row in standardization)

    def fill_chunk(chunk: slice) -> None:
        nonlocal out
        values = colors[chunk, :]
        if standardization is not None:
            values = context.transfer(values, context.widest_float)
            values = standard_score(xp)(values, offsets, scales, max_value)
        values = context.transfer(values, dtype)
        if positions is not None:
            weighted_positions = context.transfer(positions[chunk, :], dtype) * position_weight
            values = xp.concat([values, weighted_positions], axis=1)
        out = context.set_item(out, (chunk, ...), values)

    map_slices(fill_chunk, list(context.split_rows(*inputs.result_shape)))
    return out
