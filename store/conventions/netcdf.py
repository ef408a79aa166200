"""What NetCDF's library takes for missing where a variable has no `_FillValue`."""

from dataclasses import replace

from fsmount.store.arrays import Description, cf

DEFAULT_FILLS = {
    **{f"i{size}": 1 - 2 ** (8 * size - 1) + (size == 8) for size in (1, 2, 4, 8)},
    **{f"u{size}": 2 ** (8 * size) - 1 - (size == 8) for size in (1, 2, 4, 8)},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}


def with_default_fill(description: Description, name: str) -> Description:
    """Not for coordinates, bytes or plain integers, whose every value may be meant."""
    dtype, stated = description.dtype, description.attributes.keys()
    is_packed = dtype.itemsize > 1 and "scale_factor" in stated and "_Unsigned" not in stated
    is_data = description.names not in ((), (name,))
    if not (is_data and (dtype.kind == "f" or is_packed) and stated.isdisjoint(cf.MISSING)):
        return description
    fill = cf.missing_value(DEFAULT_FILLS.get(dtype.str[1:]), dtype)
    return replace(description, missing_value=fill)
