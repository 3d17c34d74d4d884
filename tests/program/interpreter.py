"""Compute a program again from its nodes alone, which shows that it holds all that the model does.

Stock layers are built anew from their configurations. Operations are looked up by their kinds.
"""

import math
import operator
from functools import reduce

import keras
import numpy as np
import tensorflow as tf

from parity.keras_side.layers import describe
from parity.program.calls import NUMBERS, Call, Scope, StockCall
from parity.program.nodes import Ref, leaves, substitute

KERNELS = {name.lower(): kernel for name, kernel in vars(tf.raw_ops).items() if name[0].isupper()}
ON_NUMBERS = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv},
    **{"floor_divide": operator.floordiv, "mod": operator.mod, "power": operator.pow, "negative": operator.neg},
    **{"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le},
    **{"greater": operator.gt, "greater_equal": operator.ge, "floor": math.floor, "ceil": math.ceil, "abs": abs},
}


class BrokenAssumption(Exception):
    """The program says that it does not hold for these inputs."""


class Interpreter:
    def __init__(self, program, weights, library=keras):
        self.program, self.library = program, library
        self.weights, self.losses = [tf.Variable(weight) for weight in weights], []
        self.values = {value: self.weights[position] for value, position in program.weights.items()}
        self.values |= {value: tf.constant(array) for value, array in program.constants.items()}

    def run(self, inputs):
        for value, array in zip(self.program.inputs, inputs, strict=True):
            self.values[value] = tf.cast(tf.constant(array), self.program.values[value].dtype)
        self._nodes(self.program.nodes)
        return [np.asarray(self.values[value]) for value in self.program.outputs]

    def _nodes(self, nodes):
        for node in nodes:
            if isinstance(node, Scope) and not self._can_build(node):
                self._nodes(node.body)
            elif isinstance(node, Call):
                self._layer(node)
            else:
                self._operation(node)

    def _can_build(self, scope):
        has_custom_part = any(isinstance(node, Scope) and node.custom for node in scope.body)
        return scope.stock and not scope.custom and not has_custom_part

    def _filled(self, structure):
        return substitute(structure, Ref, lambda ref: self.values[ref.value])

    def _layer(self, node):
        config = {name: value for name, value in node.config.items() if name != "trainable"}  # not all take it
        if isinstance(node, StockCall) and node.activation:
            config["activation"] = lambda x: self._function(node.activation, x)
        with self.library.utils.custom_object_scope(vars(self.library.layers)):
            layer = getattr(self.library.layers, node.kind).from_config(config)

        def call():
            for ref in leaves((node.args, node.kwargs), Ref):
                if tf.is_tensor(tensor := self.values[ref.value]):
                    tensor._keras_mask = self.values[node.masks[ref.value]] if ref.value in node.masks else None
            return layer(*self._filled(node.args), **{"training": False, **self._filled(node.kwargs)})

        call()
        if isinstance(node, StockCall):
            pairs = [(describe(layer).variables[role], position) for role, position in node.weights.items()]
        else:
            pairs = zip(layer.weights, sorted(node.weights.values()), strict=True)
        for variable, position in pairs:
            variable.assign(self.weights[position])
        getattr(layer, "finalize_state", list)()
        for ref, tensor in zip(leaves(node.result, Ref), leaves(call(), tf.Tensor), strict=True):
            self.values[ref.value] = tensor
            if ref.value in node.result_masks:
                self.values[node.result_masks[ref.value]] = tensor._keras_mask

    def _function(self, scope, x):
        self.values[scope.inputs[0]] = x
        self._nodes(scope.body)
        return self._filled(scope.result)

    def _operation(self, node):
        args, kwargs = self._filled((node.args, node.kwargs))
        if node.kind in ON_NUMBERS and not any(map(tf.is_tensor, args)) and self._is_number(node.outputs[0]):
            self.values[node.outputs[0]] = ON_NUMBERS[node.kind](*args)
            return
        result = self._function_for(node.kind)(*args, **kwargs)
        for value, item in zip(node.outputs, tf.nest.flatten(result) if node.outputs else [], strict=True):
            self.values[value] = item if self._is_number(value) else tf.cast(item, self.program.values[value].dtype)

    def _is_number(self, value):
        return self.program.values[value].dtype in NUMBERS

    def _function_for(self, kind):
        added = {
            "matmul": _matmul,
            "axis_size": lambda x, axis: x.shape[axis],
            "shape": tf.shape,
            "assume": _assume,
            "add_loss": self.losses.append,
            **{name: getattr(type(tf.Variable(0)), name) for name in ("assign", "assign_add", "assign_sub")},
        }
        prefix, *rest = kind.split(".")
        if prefix == "kernel":
            kernel = KERNELS[rest[0]]
            names = kernel.__wrapped__.__code__.co_varnames
            return lambda *args, **kwargs: kernel(**dict(zip(names, args, strict=False)), **kwargs)
        if prefix in ("tf", "random"):
            return reduce(getattr, rest, tf if prefix == "tf" else keras.random)
        return added.get(kind) or reduce(getattr, [prefix, *rest], keras.ops)


def _matmul(a, b, *, transpose_a, transpose_b):
    a, b = (keras.ops.swapaxes(x, -1, -2) if flip else x for x, flip in ((a, transpose_a), (b, transpose_b)))
    return keras.ops.matmul(a, b)


def _assume(x, seen, *, by):
    if seen is None or np.asarray(x).item() != seen:
        raise BrokenAssumption(by)
