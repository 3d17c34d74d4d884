"""The TensorFlow operations that a Keras 2 file may use as layers: those that only compute on tensors.

Keras 2 turns `tf.exp(x)` or `a + b` into a layer that holds the operation's name, and its loader accepts any name,
such as that of an operation that writes a file. TensorFlow's own mark for stateful operations is no guide, because
`ReadFile` lacks it. So these are allow lists: of whole groups where all members are pure, and else of single names.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

import tensorflow as tf
from tensorflow.python.util import tf_export

from parity.keras_side.stock import LOADERS

_FUNCTION_GROUPS = """__operators__ bitwise dtypes image linalg math math.special nn quantization ragged sets signal
sparse strings""".split()
_FUNCTIONS = """argsort batch_gather batch_to_space batch_to_space_nd bitcast boolean_mask broadcast_dynamic_shape
broadcast_to cast clip_by_global_norm clip_by_norm clip_by_value concat convert_to_tensor debugging.check_numerics div
dynamic_partition dynamic_stitch einsum ensure_shape expand_dims extract_volume_patches eye fill floor_div gather
gather_nd histogram_fixed_width histogram_fixed_width_bins identity identity_n linspace meshgrid norm one_hot ones
ones_like pad random.categorical random.gamma random.normal random.poisson random.shuffle random.stateless_normal
random.stateless_uniform random.truncated_normal random.uniform range rank realdiv repeat reshape reverse
reverse_sequence roll scatter_nd searchsorted sequence_mask shape shape_n size slice sort space_to_batch
space_to_batch_nd split squeeze stack stop_gradient strided_slice tensor_scatter_nd_add tensor_scatter_nd_max
tensor_scatter_nd_min tensor_scatter_nd_sub tensor_scatter_nd_update tensordot tile transpose truncatediv truncatemod
unique unique_with_counts unravel_index unstack where zeros zeros_like""".split()

# Keras 2's own formulas become layers too, when a model calls one for `add_loss`.
_KERAS_GROUPS = ("keras.activations", "keras.losses", "keras.metrics")
_KERAS_BACKEND = """binary_crossentropy binary_focal_crossentropy categorical_crossentropy
categorical_focal_crossentropy ctc_batch_cost ctc_decode ctc_label_dense_to_sparse sparse_categorical_crossentropy
switch""".split()

_NODE_GROUPS = [f"tensorflow.python.ops.gen_{x}_ops" for x in "bitwise image linalg math nn random spectral".split()]
_NODES = """BatchToSpace BatchToSpaceND Bitcast BroadcastArgs BroadcastTo CheckNumerics ConcatV2 DepthToSpace Diag
DiagPart EnsureShape ExpandDims ExtractImagePatches Fill Gather GatherNd GatherV2 Identity MatrixBandPart MatrixDiagV3
MatrixDiagPartV3 MatrixSetDiagV3 MirrorPad OneHot OnesLike Pack Pad PadV2 Rank Reshape ReverseSequence ReverseV2 Roll
ScatterNd Shape Size Slice SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze StopGradient StridedSlice
TensorScatterAdd TensorScatterUpdate Tile Transpose Unpack Where ZerosLike""".split()

# What Keras 2 forwards to ragged and sparse tensors.
_ATTRIBUTES = """bounding_shape dense_shape flat_values indices merge_dims nested_row_lengths nested_row_splits
nested_value_rowids nrows row_lengths row_limits row_splits row_starts to_sparse to_tensor value_rowids values
with_flat_values with_row_splits_dtype with_values""".split()
_CONSTRUCTORS = [f"RaggedTensor.{name}" for name in vars(tf.RaggedTensor) if name.startswith("from_")]


def unknown_operation(layer: str, settings: dict[str, Any]) -> str | None:
    """The operation that a layer of this class would run, unless it is known to be pure or the layer has none."""
    if layer in ("TFOpLambda", "SlicingOpLambda"):
        name = str(settings.get("function"))
        known = _is_pure_function(name)
    elif layer == "TensorFlowOpLayer":
        node = settings.get("node_def")
        name = str(node.get("op")) if isinstance(node, dict) else "binary NodeDef"
        known = name in _NODES or getattr(vars(tf.raw_ops).get(name), "__module__", None) in _NODE_GROUPS
    elif layer in ("InstanceProperty", "InstanceMethod"):
        name = str(settings.get("attr_name"))
        known = name in _ATTRIBUTES
    elif layer == "ClassMethod":
        name = f"{settings.get('cls_symbol')}.{settings.get('method_name')}"
        known = name in _CONSTRUCTORS
    else:
        return None
    return None if known else name


def _is_pure_function(name: str) -> bool:
    """A function is judged by its main name, since `nn` also has an alias of a sampler that reads a file."""
    function = tf_export.get_symbol_from_name(name)
    if not inspect.isfunction(function):
        return False
    group, _, last = name.rpartition(".")
    if group in _KERAS_GROUPS:
        return last not in LOADERS
    if group == "keras.backend":
        return last in _KERAS_BACKEND
    main = tf_export.get_canonical_name_for_symbol(function, add_prefix_to_v1_names=True) or ""
    main = re.sub(r"^compat\.v1\.", "", main)
    return main in _FUNCTIONS or main.rpartition(".")[0] in _FUNCTION_GROUPS
