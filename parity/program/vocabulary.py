"""One name and one set of arguments for each raw operation, however it was written.

The vocabulary is that of `keras.ops`, which follows NumPy. A node has the required arguments in `args`, and all the
others in `kwargs`, defaults included. `image.resize` and `random.normal` keep their prefixes. These are added:

    matmul        also has `transpose_a` and `transpose_b`
    axis_size     (x, axis): one size of a tensor, as a Python number
    shape         (x): all of its sizes, as a tensor
    assume        (x, seen, by=...): Python read x and saw `seen`, which is None for a whole array
    add_loss      (x)
    assign        (weight, x), and likewise `assign_add` and `assign_sub`
    draw          (..., distribution=...): the standard random numbers inside a random operation
    tf.NAME       a TensorFlow function, or a use of one, that `keras.ops` has no equal of
    kernel.NAME   the same for a TensorFlow kernel, which is seen when no known function was called

>>> translate("tf.reduce_mean", ("x",), {"axis": 1, "keepdims": False})
('mean', ('x',), {'axis': 1, 'keepdims': False})
>>> translate("tf.concat", (["x", "y"], -1), {})
('concatenate', (['x', 'y'],), {'axis': -1})
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from parity.program.nodes import Node

SIZES = {"axis_size", "shape", "size", "tf.rank", "tf.shape_n", "kernel.shapen", "kernel.rank"}  # they read no element
MOVES = set(
    """reshape ravel transpose swapaxes moveaxis rearrange expand_dims squeeze copy array cast stack pad
    tf.linalg.matrix_transpose""".split()
)
SUMS = set(
    """sum mean average var std moments norm normalize logsumexp layer_normalization rms_normalization tf.norm
    tf.nn.l2_normalize""".split()
)
LOOKUPS = {"take", "take_along_axis", "tf.gather", "tf.gather_nd", "tf.nn.embedding_lookup", "kernel.gathernd"}
LOOKUPS |= {"kernel.gatherv2", "kernel.resourcegather", "kernel.resourcegathernd"}


def _with(*args: Any, **kwargs: Any) -> Any:
    """The pair (args, kwargs) that a translation returns."""
    return args, kwargs


def _operands(*args: Any, **_: Any) -> Any:
    """Keep the positional arguments and drop the named ones."""
    return args, {}


def _product(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, **rest: Any) -> Any:
    first, second = (rest.get(f"adjoint_{x}") or rest.get(f"adj_{y}") or False for x, y in ("ax", "by"))
    return _with(a, b, transpose_a=transpose_a or first, transpose_b=transpose_b or second)


def _split(x: Any, parts: Any, axis: Any, **_: Any) -> Any:
    """TensorFlow takes the parts' sizes, and NumPy the places to cut."""
    if isinstance(parts, int):
        return _with(x, parts, axis=axis)
    is_plain = isinstance(parts, (list, tuple)) and all(isinstance(n, int) and n >= 0 for n in parts[:-1])
    return is_plain and _with(x, list(accumulate(parts[:-1])), axis=axis)


def _pad(x: Any, widths: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    return _with(x, widths, mode=mode.lower(), constant_values=constant_values or None)


def _range(start: Any, limit: Any, delta: Any, dtype: Any) -> Any:
    return _with(start, stop=limit, step=None if delta == 1 else delta, dtype=dtype)


def _one_hot(x: Any, depth: Any, on_value: Any, off_value: Any, axis: Any, dtype: Any) -> Any:
    return on_value is off_value is None and _with(x, depth, axis=_last(axis), dtype=dtype, sparse=False)


def _cumulative(x: Any, axis: Any, exclusive: bool, reverse: bool) -> Any:
    return not (exclusive or reverse) and _with(x, axis=axis, dtype=None)


def _take(x: Any, ids: Any, axis: Any = None, batch_dims: int = 0, **_: Any) -> Any:
    return not batch_dims and _with(x, ids, axis=axis or 0)


def _last(axis: Any) -> Any:
    return -1 if axis is None else axis


def _renamed(prefix: str, words: str, arrange: Callable[..., Any]) -> dict[str, tuple[str, Callable[..., Any]]]:
    """Entries for `TRANSLATIONS`. Each word is `framework_name:kind`, or one name where the two are the same."""
    pairs = ((word.split(":")[0], word.split(":")[-1].lower()) for word in words.split())
    return {prefix + source: (kind, arrange) for source, kind in pairs}


# For each name in the framework: the node's kind, and a function that gives the node's (args, kwargs).
# That function returns False for a call that `keras.ops` cannot express, which then keeps the framework's name.
TRANSLATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    **_renamed("", "absolute:abs amax:max amin:min swish:silu hard_swish:hard_silu true_divide:divide", _with),
    "matmul": ("matmul", _product),
    "convert_to_tensor": ("array", lambda x, dtype, **_: _with(x, dtype=dtype)),
    **_renamed(
        "tf.",
        """abs add subtract multiply divide truediv:divide realdiv:divide negative square sqrt pow:power exp floor sign
        maximum minimum sin cos tan sinh cosh tanh asin:arcsin acos:arccos atan:arctan atan2:arctan2 asinh:arcsinh
        acosh:arccosh atanh:arctanh sigmoid equal not_equal less less_equal greater greater_equal logical_and logical_or
        logical_not cast reshape expand_dims tile broadcast_to stop_gradient identity:copy clip_by_value:clip einsum
        shape size math.log:log math.log1p:log1p math.expm1:expm1 math.rsqrt:rsqrt math.erf:erf math.ceil:ceil
        math.reciprocal:reciprocal math.floordiv:floor_divide math.floormod:mod math.divide_no_nan:divide_no_nan
        math.is_nan:isnan math.is_inf:isinf math.is_finite:isfinite math.logical_xor:logical_xor math.softplus:softplus
        math.log_sigmoid:log_sigmoid nn.relu:relu nn.relu6:relu6 nn.selu:selu nn.softsign:softsign __operators__.add:add
        __operators__.eq:equal __operators__.ne:not_equal __operators__.getitem:get_item""",
        _operands,
    ),
    **_renamed(
        "tf.",
        """reduce_sum:sum reduce_mean:mean reduce_any:any reduce_all:all reduce_logsumexp:logsumexp
        math.reduce_variance:var math.reduce_std:std squeeze stack unstack repeat nn.gelu:gelu math.top_k:top_k
        random.normal:random.normal random.truncated_normal:random.truncated_normal""",
        lambda *args, index_type=None, **kwargs: (args, kwargs),
    ),
    **_renamed("tf.", "reduce_max:max reduce_min:min", lambda x, **rest: _with(x, **rest, initial=None)),
    **_renamed("tf.", "argmax argmin", lambda x, axis, **_: _with(x, axis=axis or 0, keepdims=False)),
    **_renamed("tf.", "zeros ones zeros_like ones_like", lambda x, dtype, **_: _with(x, dtype=dtype)),
    **_renamed("tf.nn.", "softmax log_softmax", lambda x, axis: _with(x, axis=_last(axis))),
    **_renamed("tf.math.", "cumsum cumprod", _cumulative),
    "tf.reduce_prod": ("prod", lambda x, **rest: _with(x, **rest, dtype=None)),
    "tf.constant": ("array", lambda x, dtype, shape: shape is None and _with(x, dtype=dtype)),
    "tf.convert_to_tensor": ("array", lambda x, dtype, **_: _with(x, dtype=dtype)),
    "tf.concat": ("concatenate", lambda xs, axis: _with(xs, axis=axis)),
    "tf.fill": ("full", lambda shape, x, **_: _with(shape, x, dtype=None)),
    "tf.gather": ("take", _take),
    "tf.matmul": ("matmul", _product),
    "tf.one_hot": ("one_hot", _one_hot),
    "tf.pad": ("pad", _pad),
    "tf.range": ("arange", _range),
    "tf.reverse": ("flip", lambda x, axis: _with(x, axis=axis)),
    "tf.roll": ("roll", lambda x, shift, axis: _with(x, shift, axis=axis)),
    "tf.round": ("round", lambda x: _with(x, decimals=0)),
    "tf.split": ("split", _split),
    "tf.tensordot": ("tensordot", lambda a, b, axes: _with(a, b, axes=axes)),
    "tf.transpose": ("transpose", lambda x, perm, conjugate: not conjugate and _with(x, axes=perm)),
    "tf.where": ("where", lambda condition, x, y: x is not None and _with(condition, x1=x, x2=y)),
    "tf.nn.bias_add": ("add", lambda x, b, data_format: not (data_format or "").startswith("NC") and _with(x, b)),
    "tf.nn.elu": ("elu", lambda x: _with(x, alpha=1.0)),
    "tf.nn.leaky_relu": ("leaky_relu", lambda x, alpha: _with(x, negative_slope=alpha)),
    "tf.nn.moments": (
        "moments",
        lambda x, axes, shift, keepdims: _with(x, axes, keepdims=keepdims, synchronized=False),
    ),
    "tf.nn.silu": ("silu", lambda x, beta=1.0: beta == 1 and _with(x)),
    "tf.nn.dropout": ("random.dropout", _with),
    "tf.random.uniform": (
        "random.uniform",
        lambda shape, maxval, **rest: _with(shape, maxval=1.0 if maxval is None else maxval, **rest),
    ),
    **_renamed(
        "kernel.",
        """abs add addv2:add sub:subtract mul:multiply realdiv:divide neg:negative square sqrt rsqrt pow:power exp log
        erf floor maximum minimum sin cos tanh sigmoid relu relu6 selu softplus softsign equal notequal:not_equal less
        lessequal:less_equal greater greaterequal:greater_equal logicaland:logical_and logicalor:logical_or reshape
        logicalnot:logical_not expanddims:expand_dims stopgradient:stop_gradient identity:copy readvariableop:copy shape
        size assignvariableop:assign assignaddvariableop:assign_add assignsubvariableop:assign_sub""",
        _operands,
    ),
    **_renamed("kernel.", "matmul batchmatmulv2:matmul", _product),
    **_renamed("kernel.", "sum mean", lambda x, axis, keep_dims: _with(x, axis=axis, keepdims=keep_dims)),
    "kernel.cast": ("cast", lambda x, DstT, **_: _with(x, DstT)),
    "kernel.concatv2": ("concatenate", lambda xs, axis: _with(xs, axis=axis)),
    "kernel.pack": ("stack", _with),
    "kernel.pad": ("pad", _pad),
    "kernel.softmax": ("softmax", lambda x: _with(x, axis=-1)),
    "kernel.squeeze": ("squeeze", lambda x, squeeze_dims: _with(x, axis=squeeze_dims or None)),
    "kernel.transpose": ("transpose", lambda x, perm: _with(x, axes=perm)),
}


def translate(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """The kind and the arguments of a node, from those of the function or the kernel that was called."""
    kind, arrange = TRANSLATIONS.get(name, (name, _with))
    try:
        arranged = arrange(*args, **kwargs)
    except TypeError:  # another release of the framework has other parameters
        arranged = None
    return (kind, arranged[0], arranged[1]) if arranged else (name, args, kwargs)


def pads_with_values(node: Node) -> bool:
    """Whether this is a `pad` that does more than move values, since it adds something other than zeros."""
    return node.kind == "pad" and bool(node.kwargs.get("mode") != "constant" or node.kwargs.get("constant_values"))


def kernel_kind(kernel: str) -> str:
    """The kind of a kernel of which only the name is known.

    >>> kernel_kind("AddV2"), kernel_kind("Cholesky")
    ('add', 'kernel.cholesky')
    """
    name = f"kernel.{kernel.lower()}"
    return TRANSLATIONS[name][0] if name in TRANSLATIONS else name
