"""JAX's elementwise primitives, on vectors. NaN and infinity pass through as they do in XLA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from hotlap.compute.native.ir import ITEMSIZES, TYPES, Unsupported, Vector

# The rational approximations that XLA uses, highest power of x squared first.
_TANH_ABOVE = [-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11]
_TANH_ABOVE += [5.12229709037114e-8, 1.48572235717979e-5, 6.37261928875436e-4, 4.89352455891786e-3]
_TANH_BELOW = [1.19825839466702e-6, 1.18534705686654e-4, 2.268434632439e-3, 4.89352518554385e-3]
_ERF_ABOVE = [2.2905065861e-4, 3.4082910107e-3, 5.0955695062e-2, 0.1852083224, 1.12837914352]
_ERF_BELOW = [-1.1791602954e-7, 2.3547966471e-5, 1.0179625279e-3, 1.4070470171e-2, 0.11098505178]
_ERF_BELOW += [0.4974692511, 1.0]
_ERF_INV_MIDDLE = [2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4]
_ERF_INV_MIDDLE += [-1.25372503e-3, -4.17768164e-3, 0.246640727, 1.50140941]
_ERF_INV_TAILS = [-2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3]
_ERF_INV_TAILS += [-7.6224613e-3, 9.43887047e-3, 1.00167406, 2.83297682]
_BITS_OF_ROOT_HALF = 0x3F3504F3


def _by_type(real: str, signed: str = "", unsigned: str = "", gives: str | None = None) -> Any:
    def operation(x: Vector, y: Any) -> Vector:
        name = {"float32": real, "int32": signed, "int8": signed}.get(x.dtype, unsigned or signed)
        if not name:
            raise Unsupported(f"{real.removeprefix('f') or 'a search'} of {x.dtype}")
        return x.binary(name, y, gives)

    return operation


add, sub = _by_type("fadd contract", "add"), _by_type("fsub contract", "sub")
mul, _quotient = _by_type("fmul contract", "mul"), _by_type("fdiv", "sdiv", "udiv")
eq, ne = _by_type("fcmp oeq", "icmp eq", gives="bool"), _by_type("fcmp une", "icmp ne", "", "bool")
lt, le, gt, ge = (
    _by_type(f"fcmp o{order}", f"icmp s{order}", f"icmp u{order}", "bool")
    for order in ("lt", "le", "gt", "ge")
)


def _extreme(beats: Any, x: Vector, y: Any) -> Vector:
    return ne(x, x).select(x, beats(x, y).select(x, y))


maximum, minimum = functools.partial(_extreme, gt), functools.partial(_extreme, lt)


def div(x: Vector, y: Any) -> Vector:
    """The processor would trap on these integers: XLA has x / 0 = -1, and lets x / -1 wrap."""
    if x.dtype == "float32":
        return _quotient(x, y)
    negates = eq(y, -1).binary("and", lt(y, 0))
    quotient = _quotient(x, eq(y, 0).binary("or", negates).select(y.like(1), y))
    return eq(y, 0).select(x.like(-1), negates.select(mul(x, -1), quotient))


def rem(x: Vector, y: Vector) -> Vector:
    return x.binary("frem", y) if x.dtype == "float32" else sub(x, mul(div(x, y), y))


def _shift(how: str, x: Vector, y: Vector) -> Vector:
    return y.binary("icmp ult", 8 * ITEMSIZES[x.dtype], "bool").select(x.binary(how, y), 0)


def reciprocal(x: Vector) -> Vector:
    return div(x.like(1), x)


def _clip(x: Vector, low: float, high: float) -> Vector:
    x = lt(x, low).select(x.like(low), x)
    return gt(x, high).select(x.like(high), x)


def _polynomial(x: Vector, coefficients: Sequence[Any]) -> Vector:
    first, *others = map(x.like, coefficients)
    return functools.reduce(lambda total, next: total.call("fmuladd", x, next), others, first)


def _sigmoidal(above: Sequence[float], below: Sequence[float], is_one: float, x: Vector) -> Vector:
    x = _clip(x, -is_one, is_one)
    square = mul(x, x)
    return div(mul(x, _polynomial(square, above)), _polynomial(square, below))


tanh = functools.partial(_sigmoidal, _TANH_ABOVE, _TANH_BELOW, 7.998811721801758)
erf = functools.partial(_sigmoidal, _ERF_ABOVE, _ERF_BELOW, 3.7439211627767994)


def exp(x: Vector) -> Vector:
    """As 2**n * exp(r), with r so small that Taylor's series is exact to float32."""
    x = _clip(x, -88.0, 88.8)
    n = _clip(mul(x, 1 / math.log(2)).call("rint"), -127, 127)
    r = sub(sub(x, mul(n, 0.693359375)), mul(n, math.log(2) - 0.693359375))
    exponent = add(eq(n, n).select(n, 0).cast("fptosi", "int32"), 127).binary("shl", 23)
    series = _polynomial(r, [1 / math.factorial(k) for k in range(8, -1, -1)])
    return mul(series, exponent.cast("bitcast", "float32"))


def expm1(x: Vector) -> Vector:
    whole = exp(x)
    return lt(x.call("fabs"), 0.5).select(mul(tanh(mul(x, 0.5)), add(whole, 1)), sub(whole, 1))


def log(x: Vector) -> Vector:
    """As n log 2 + log m, with m so near 1 that a few terms of the series for artanh are exact."""
    bits = x.cast("bitcast", "int32")
    n = sub(bits, _BITS_OF_ROOT_HALF).binary("ashr", 23)
    m = sub(bits, n.binary("shl", 23)).cast("bitcast", "float32")
    s = div(sub(m, 1), add(m, 1))
    series = mul(s, _polynomial(mul(s, s), [2 / k for k in range(11, 0, -2)]))
    found = add(mul(convert(n, new_dtype="float32"), math.log(2)), series)
    odd = eq(x, 0).select(x.like(-math.inf), lt(x, 0).select(x.like(math.nan), x))
    return gt(x, 0).binary("and", lt(x, math.inf)).select(found, odd)


def log1p(x: Vector) -> Vector:
    """Kahan's correction for what 1 + x rounds away."""
    u = add(x, 1)
    corrected = mul(log(u), div(x, sub(u, 1)))
    return eq(u, 1).binary("or", eq(u, math.inf)).select(x, corrected)


def erf_inv(x: Vector) -> Vector:
    """Two polynomials, for the middle and for the tails (Giles, 2010)."""
    w = mul(log1p(mul(mul(x, -1), x)), -1)
    middle = _polynomial(sub(w, 2.5), _ERF_INV_MIDDLE)
    tails = _polynomial(sub(w.call("sqrt"), 3), _ERF_INV_TAILS)
    return mul(x, eq(w, math.inf).select(w, lt(w, 5).select(middle, tails)))


def convert(x: Vector, *, new_dtype: Any) -> Vector:
    dtype, signed = str(new_dtype), x.dtype.startswith("int")
    if dtype == "bool":
        return ne(x, 0)
    if TYPES[dtype] == TYPES[x.dtype]:
        return x.cast("bitcast", dtype)
    if dtype == "float32":
        return x.cast("sitofp" if signed else "uitofp", dtype)
    if x.dtype == "float32":
        name = f"llvm.fpto{'u' if dtype[0] == 'u' else 's'}i.sat"
        return x.new(f"call <{x.lanes} x {TYPES[dtype]}> @{name}({x})", dtype)
    return x.cast("trunc" if ITEMSIZES[x.dtype] == 4 else "sext" if signed else "zext", dtype)


def integer_pow(x: Vector, *, y: int) -> Vector:
    product = functools.reduce(mul, [x] * abs(y), x.like(1))
    return product if y >= 0 else reciprocal(product)


def select_n(which: Vector, *cases: Vector) -> Vector:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = eq(which, number).select(case, chosen)
    return chosen


OPERATIONS: dict[str, Callable[..., Vector]] = {
    **{"add": add, "add_any": add, "sub": sub, "mul": mul, "div": div, "rem": rem},
    **{"eq": eq, "ne": ne, "lt": lt, "le": le, "gt": gt, "ge": ge},
    **{"lt_to": _by_type("", "icmp slt", "icmp ult", "bool")},
    **{"le_to": _by_type("", "icmp sle", "icmp ule", "bool")},
    **{"max": maximum, "min": minimum, "select_n": select_n},
    **{"exp": exp, "expm1": expm1, "log": log, "log1p": log1p},
    **{"tanh": tanh, "erf": erf, "erf_inv": erf_inv},
    **{"convert_element_type": convert, "integer_pow": integer_pow},
    **{f: lambda x, f=f: x.call(f) for f in ("sqrt", "sin", "cos", "floor", "ceil")},
    **{f: lambda x, y, f=f: x.binary(f, y) for f in ("and", "or", "xor")},
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "round": lambda x, *, rounding_method: x.call("rint" if rounding_method else "round"),
    "not": lambda x: x.binary("xor", -1),
    "neg": lambda x: mul(x, -1),
    "abs": lambda x: x.call("fabs") if x.dtype == "float32" else maximum(x, mul(x, -1)),
    "sign": lambda x: gt(x, 0).select(x.like(1), lt(x, 0).select(x.like(-1), x)),
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "square": lambda x: mul(x, x),
    "one_minus_square": lambda x: mul(add(x, 1), sub(x.like(1), x)),
    "rsqrt": lambda x: reciprocal(x.call("sqrt")),
    "pow": lambda x, y: x.call("pow", convert(y, new_dtype="float32")),
    "logistic": lambda x: reciprocal(add(exp(mul(x, -1)), 1)),
    "polynomial": lambda x, *coefficients: _polynomial(x, coefficients[::-1]),
    "is_finite": lambda x: lt(x.call("fabs"), math.inf),
}
