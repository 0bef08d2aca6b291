"""JAX's elementwise primitives and reductions, each as an expression in C and in NumPy."""

from typing import NamedTuple


class Spelling(NamedTuple):
    c: str
    numpy: str


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = "sqrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh floor ceil"

ELEMENTWISE = {
    **{name: Spelling(*[f"{{0}} {sign} {{1}}"] * 2) for name, sign in _OPERATORS.items()},
    **{name: Spelling(f"{name}f({{0}})", f"np.{name}({{0}})") for name in _FUNCTIONS.split()},
    "copy": Spelling("{0}", "{0}"),
    "neg": Spelling("-{0}", "-{0}"),
    "not": Spelling("!{0}", "~{0}"),
    "abs": Spelling("fabs((double){0})", "np.abs({0})"),
    "sign": Spelling("({0} > 0) - ({0} < 0)", "np.sign({0})"),
    "round": Spelling("rintf({0})", "np.rint({0})"),
    "square": Spelling("{0} * {0}", "np.square({0})"),
    "rsqrt": Spelling("1 / sqrtf({0})", "1 / np.sqrt({0})"),
    "logistic": Spelling("1 / (1 + expf(-{0}))", "1 / (1 + np.exp(-{0}))"),
    "erf": Spelling("erff({0})", "np.vectorize(math.erf)({0})"),
    "erfc": Spelling("erfcf({0})", "np.vectorize(math.erfc)({0})"),
    "is_finite": Spelling("fabsf({0}) < INFINITY", "np.isfinite({0})"),
    "max": Spelling("{0} > {1} ? {0} : {1}", "np.maximum({0}, {1})"),
    "min": Spelling("{0} < {1} ? {0} : {1}", "np.minimum({0}, {1})"),
    "pow": Spelling("powf({0}, {1})", "np.power({0}, {1})"),
    "rem": Spelling("fmod({0}, {1})", "np.fmod({0}, {1})"),
    "atan2": Spelling("atan2f({0}, {1})", "np.arctan2({0}, {1})"),
    "clamp": Spelling("{1} < {0} ? {0} : {1} > {2} ? {2} : {1}", "np.clip({1}, {0}, {2})"),
    "select_n": Spelling("{0} ? {2} : {1}", "np.where({0}, {2}, {1})"),
}

REDUCTIONS = {
    "reduce_sum": Spelling("s += {0}", "sum"),
    "reduce_prod": Spelling("s *= {0}", "prod"),
    "reduce_max": Spelling("s = {0} > s ? {0} : s", "max"),
    "reduce_min": Spelling("s = {0} < s ? {0} : s", "min"),
    "reduce_or": Spelling("s |= {0}", "any"),
    "reduce_and": Spelling("s &= {0}", "all"),
    "argmax": Spelling("{{ if ({0} > s) {{ s = {0}; at = n; }} n++; }}", "argmax"),
    "argmin": Spelling("{{ if ({0} < s) {{ s = {0}; at = n; }} n++; }}", "argmin"),
}
"""In C, the statement that adds one element to `s`. In NumPy, an array's method."""
