"""What each array view must give, worked out with NumPy, TensorStore and exact arithmetic."""

import math
import statistics
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import tensorstore
from hypothesis import strategies as st

INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
TIFF_TYPES = {
    **{name: name for name in ("uint8", "uint16", "int16", "float32")},
    "bool": "uint8",
    "int8": "int16",
    "float16": "float32",
}
_MOST_DONE_BY_HAND = 5000


class DoesNotFitError(Exception):
    """The view named by the argument exists, but reading all of it must fail."""


@dataclass(frozen=True)
class Expected:
    values: np.ndarray
    names: tuple[str, ...]
    missing: object = None
    is_approximate: bool = False
    """A sum of floats, whose last bits depend on the order of adding."""
    is_resliced: bool = False

    def with_values(self, values, **changes):
        return replace(self, values=np.asarray(values), **changes)

    def without_axis(self, axis, values, **changes):
        return self.with_values(values, names=self.names[:axis] + self.names[axis + 1 :], **changes)

    def tiff_pixels(self):
        """The bytes that end data.tif."""
        names, dtype = self.names, self.values.dtype
        ranked = names if self.is_resliced else "zyx"
        *leading, y, x = [None, *(name for name in ranked if name in "zyx" and name in names)]
        is_rgb = names[-1] == "c" and self.values.shape[-1] == 3 and dtype == np.uint8
        order = ["t", *leading, y, x, "c"] if is_rgb else ["t", *leading, "c", y, x]
        ordered = self.values.transpose([names.index(name) for name in order if name in names])
        return ordered.astype(TIFF_TYPES[dtype.name]).tobytes()

    @property
    def has_tiff(self):
        return self.values.dtype.name in TIFF_TYPES and any(name in "zyx" for name in self.names)


def extremes(dtype):
    """Values at which arithmetic tends to go wrong."""
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wanted = [low, low + 1, high, high - 1, high // 2 + 1, 2**24 + 1, 2**53 + 1, -3, -2, -1]
        return [value for value in [*wanted, 0, 1, 2, 3, 7] if low <= value <= high]
    wanted = [math.nan, math.inf, -math.inf, 0.0, 0.1, 0.5, 1.5, 2.5, -0.5, -1.5, 7.0, 255.5]
    if dtype != np.float16:
        wanted += [2.0**31, 2.0**32, 2.0**63, -(2.0**63), 2.0**64, 65535.5]
    return wanted + ([1 + 2j, 0.1j, complex(math.nan, 0.1)] if dtype.kind == "c" else [])


def convert(value, dtype):
    """One Python number, as `as_DTYPE` must give it."""
    if dtype.kind != "c":
        value = value.real
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype).item()
    limits = np.iinfo(dtype)
    return 0 if value != value else round(min(max(value, limits.min), limits.max))


def is_same(first, second):
    parts = ((first.real, second.real), (first.imag, second.imag))
    return all(a == b or (a != a and b != b) for a, b in parts)


def _each(values, function, dtype):
    distinct, inverse = np.unique(values, return_inverse=True, equal_nan=False)
    return np.array([*map(function, distinct.tolist())], dtype)[inverse].reshape(values.shape)


def _carried(missing, dtype):
    if missing is None or dtype.kind == "c":
        return None
    converted = convert(missing, dtype)
    return converted if dtype.kind == "f" or converted == missing else None


def _reduce_block(block, method, dtype, missing):
    valid = [value for value in block.ravel().tolist() if value == value and value != missing]
    if not valid:
        return math.nan if missing is None else missing
    if method == "sum":
        return sum(valid)
    if method == "mean":
        is_whole = dtype.kind in "biu"
        return round(Fraction(sum(valid), len(valid))) if is_whole else sum(valid) / len(valid)
    if method == "mode":
        return min(statistics.multimode(valid))
    return {"min": min, "max": max, "median": statistics.median_low}[method](valid)


def reduce_by_hand(values, factors, method, dtype, missing=None):
    shape = [-(-size // factor) for size, factor in zip(values.shape, factors, strict=True)]
    results = []
    for index in np.ndindex(*shape):
        block = values[*(slice(i * f, (i + 1) * f) for i, f in zip(index, factors, strict=True))]
        results.append(_reduce_block(block, method, dtype, missing))
    with np.errstate(over="ignore"):
        return np.array(results, dtype).reshape(shape)


def downsample(values, factors, method):
    return tensorstore.downsample(tensorstore.array(values), factors, method).read().result()


def _axis(draw, now):
    axis = draw(st.integers(0, len(now.names) - 1))
    return axis, draw(st.sampled_from([now.names[axis], f"d{axis}"]))


def _range(draw, now):
    axis, name = _axis(draw, now)
    size = now.values.shape[axis]
    start = draw(st.integers(0, size // 2))
    stop, step = size - draw(st.integers(0, (size - start) // 2)), draw(st.sampled_from([1, 2, 5]))
    forms = [f"{start}-{stop}", f"{start}to{stop - 1}", *[f"{start}-"] * (stop == size)]
    text = draw(st.sampled_from(forms)) + f"_step{step}" * (step > 1)
    return f"{name}_{text}", now.with_values(now.values.take(range(start, stop, step), axis))


def _indices(draw, now):
    axis, name = _axis(draw, now)
    chosen = draw(st.lists(st.integers(0, now.values.shape[axis] - 1), min_size=1, max_size=6))
    view = f"{name}_{'+'.join(map(str, chosen))}"
    if len(chosen) == 1:
        return view, now.without_axis(axis, now.values.take(chosen[0], axis))
    return view, now.with_values(now.values.take(chosen, axis))


def _flip(draw, now):
    axis, name = _axis(draw, now)
    return f"flip_{name}", now.with_values(np.flip(now.values, axis))


def _transpose(draw, now):
    names = tuple(draw(st.permutations(now.names)))
    values = now.values.transpose([*map(now.names.index, names)])
    return f"transpose_{'+'.join(names)}", now.with_values(values, names=names, is_resliced=True)


def _rename(draw, now):
    names = tuple(draw(st.permutations("tczyx"))[: len(now.names)])
    return f"axes_{'+'.join(names)}", replace(now, names=names)


def _cast(draw, now):
    is_large = now.values.size > _MOST_DONE_BY_HAND
    dtype = np.dtype(draw(st.sampled_from(INTEGERS if is_large else NUMBERS)))
    view = f"{draw(st.sampled_from(['as', 'exact']))}_{dtype}"

    def checked(value):
        if view.startswith("exact") and not is_same(convert(value, dtype), value):
            raise DoesNotFitError(view)
        return convert(value, dtype)

    values = _each(now.values, checked, dtype)
    return view, now.with_values(values, missing=_carried(now.missing, dtype))


def _window(draw, now):
    ends = st.sampled_from([-3, 0, 2, 7, 510, 1000])
    low, high = draw(st.lists(ends, min_size=2, max_size=2, unique=True))

    def scale(value):
        if not math.isfinite(value):
            return convert(value * (high - low), np.dtype("u1"))
        return convert((Fraction(value) - low) * 255 / (high - low), np.dtype("u1"))

    return f"window_{low}to{high}", now.with_values(_each(now.values, scale, "u1"), missing=None)


def _mask(draw, now):
    dtype = now.values.dtype
    possible = [0, 0.5, -1.5, 7] if dtype.kind == "f" else [*map(int, extremes(dtype))]
    wanted = draw(st.lists(st.sampled_from(possible), min_size=1, max_size=3))
    values = _each(now.values, lambda value: 255 * (value in wanted), "u1")
    return f"mask_{'+'.join(map(str, wanted))}", now.with_values(values, missing=None)


def _unpack(draw, now):
    values = _each(now.values, lambda v: math.nan if v == now.missing else float(v), "f8")
    return "unpack", now.with_values(values, missing=None)


def _bin(draw, now):
    values, kind = now.values, now.values.dtype.kind
    methods = ["", "mean", "stride"] + ["min", "max", "median", "mode"] * (kind != "c")
    suffix = draw(st.sampled_from(methods))
    some_factor = st.sampled_from([2, 1, 3, 4, 17, 40])
    factors = [draw(some_factor) for _ in now.names]
    spelling = draw(st.sampled_from(["named", "each", "space"]))
    if spelling == "space" and set(now.names) & set("zyx"):
        spec, factors = factors[0], [factors[0] if name in "zyx" else 1 for name in now.names]
    elif spelling == "each":
        spec = "x".join(map(str, factors))
    else:
        spec = "+".join(f"{name}{factor}" for name, factor in zip(now.names, factors, strict=True))
    view, method = f"bin_{spec}_{suffix}".rstrip("_"), suffix or "mean"
    if max(factors) == 1:
        return view, now
    if method == "stride" or values.size > _MOST_DONE_BY_HAND:
        return view, now.with_values(downsample(values, factors, method))
    result = reduce_by_hand(values, factors, method, values.dtype, now.missing)
    if kind in "biu" and now.missing is None:
        np.testing.assert_array_equal(result, downsample(values, factors, method))
    return view, now.with_values(result, is_approximate=kind in "fc" and method == "mean")


def _project(draw, now):
    axis, name = _axis(draw, now)
    values, dtype = now.values, now.values.dtype
    if values.size > _MOST_DONE_BY_HAND:
        method = draw(st.sampled_from(["max", "min", "sum"]))
        return f"project_{name}_{method}", now.without_axis(axis, getattr(values, method)(axis))
    method = draw(st.sampled_from(["mean", "sum"] + ["max", "min"] * (dtype.kind != "c")))
    view = f"project_{name}_{method}"
    if method == "mean" and dtype != np.float32:
        dtype = np.dtype("c16" if dtype.kind == "c" else "f8")
    elif method == "sum":
        dtype = np.dtype({"b": "i8", "i": "i8", "u": "u8", "f": "f8", "c": "c16"}[dtype.kind])
    factors = [size if other == axis else 1 for other, size in enumerate(values.shape)]
    missing = now.missing
    if method == "sum" and dtype.kind in "iu" and missing:
        missing = np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min
        values = np.where(values == now.missing, dtype.type(missing), values.astype(dtype))
    try:
        result = reduce_by_hand(values, factors, method, dtype, missing)
    except OverflowError:
        raise DoesNotFitError(view) from None
    return view, now.without_axis(
        axis,
        result.squeeze(axis),
        missing=_carried(missing, dtype),
        is_approximate=dtype.kind in "fc" and method in ("mean", "sum"),
    )


def draw_view(draw, now):
    """The name of a view that applies to `now`, and what it holds."""
    views = [_bin, _range, _project, _indices, _flip, _transpose, _bin, _rename] * bool(now.names)
    views.append(_cast)
    if now.values.dtype.kind != "c":
        views += [_window, _mask] + [_unpack] * (now.values.size <= _MOST_DONE_BY_HAND)
    return draw(st.sampled_from(views))(draw, replace(now, is_approximate=False))
