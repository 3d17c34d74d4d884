"""Models of rows of numbers, ids, points and graphs."""

import keras
from keras import layers, ops

from tests.mutation.models.subject import Subject, floats, ids, trained


def autoencoder(rng):
    stack = [
        keras.Input((7,)),
        layers.GaussianNoise(0.1),
        layers.Dense(5, activation="selu"),
        layers.Dense(3, activation="softplus", kernel_regularizer=keras.regularizers.L2(0.01)),
        layers.Dense(5, activation="selu"),
        layers.Dense(7),
    ]
    rows = floats(rng, 7)
    return trained(keras.Sequential(stack), rows, rows, keras.optimizers.Adagrad(0.05), "mse")


class Distance(layers.Layer):
    def call(self, left, right):
        return ops.sqrt(ops.maximum(ops.sum(ops.square(left - right), axis=1, keepdims=True), 1e-4))


def siamese(rng):
    tower = keras.Sequential([layers.Dense(8, activation="relu"), layers.Dense(5), layers.UnitNormalization()])
    left, right = keras.Input((6,)), keras.Input((6,))
    same = layers.Dense(1, activation="sigmoid")(Distance()(tower(left), tower(right)))
    return Subject(keras.Model([left, right], same), [floats(rng, 6), floats(rng, 6)])


def recommender(rng):
    user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    users, items = layers.Embedding(9, 5)(user), layers.Embedding(12, 5)(item)
    deep = layers.Dense(1)(layers.Dense(6, activation="relu")(layers.Concatenate()([users, items])))
    score = layers.Dot(1)([users, items]) + deep + layers.Embedding(12, 1)(item)
    return Subject(keras.Model([user, item], ops.sigmoid(score) * 4.5 + 0.5), [ids(rng, 9), ids(rng, 12)])


class Interactions(layers.Layer):
    def call(self, x):
        return 0.5 * ops.sum(ops.square(ops.sum(x, axis=1)) - ops.sum(ops.square(x), axis=1), axis=1, keepdims=True)


def deep_fm(rng):
    fields = keras.Input((3,), dtype="int32")
    vectors = layers.Embedding(14, 5)(fields)
    first = ops.sum(layers.Embedding(14, 1)(fields), axis=1)
    deep = layers.Dense(1)(layers.Dense(6, activation="relu")(layers.Flatten()(vectors)))
    return Subject(keras.Model(fields, ops.sigmoid(first + Interactions()(vectors) + deep)), ids(rng, 14, 3))


def highway(rng):
    row = keras.Input((5,))
    x = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(6, activation="relu")(row)))
    gate = layers.Dense(6, activation="sigmoid")(x)
    x = gate * layers.Dense(6, activation="tanh")(x) + (1.0 - gate) * x
    model = keras.Model(row, layers.Dense(3, activation="softmax")(x))
    targets = keras.utils.to_categorical(ids(rng, 3), 3).astype("float32")
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 100, 0.9))
    return trained(model, floats(rng, 5), targets, optimizer, keras.losses.CategoricalCrossentropy(label_smoothing=0.1))


class Experts(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(3, shape[-1], 6), name="kernel")
        self.router = self.add_weight(shape=(shape[-1], 3), name="router")

    def call(self, x):
        shares = ops.softmax(ops.matmul(x, self.router) / 2.0, axis=-1)
        return ops.sum(ops.relu(ops.einsum("bi,eio->beo", x, self.kernel)) * ops.expand_dims(shares, -1), axis=1)


def experts(rng):
    row = keras.Input((5,))
    x = Experts()(layers.Dense(7, activation="mish")(row))
    return Subject(keras.Model(row, [layers.Dense(3, activation="softmax")(x), layers.Dense(1)(x)]), floats(rng, 5))


class GraphConvolution(layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.dense = layers.Dense(units)

    def call(self, nodes, edges):
        degrees = ops.sum(ops.abs(edges), axis=-1, keepdims=True) + 1.0
        return ops.leaky_relu((ops.matmul(edges, self.dense(nodes))) / degrees, 0.1)


def graph(rng):
    nodes, edges = keras.Input((5, 3)), keras.Input((5, 5))
    x = GraphConvolution(7)(GraphConvolution(6)(nodes, edges), edges)
    model = keras.Model([nodes, edges], layers.Dense(2)(ops.mean(x, axis=1)))
    return Subject(model, [floats(rng, 5, 3), floats(rng, 5, 5)])


def pointnet(rng):
    points = keras.Input((None, 3))
    turn = layers.Dense(9)(layers.GlobalMaxPooling1D()(layers.Conv1D(6, 1, activation="relu")(points)))
    x = layers.Dot((2, 1))([points, layers.Reshape((3, 3))(turn)])
    x = layers.GlobalMaxPooling1D()(layers.Conv1D(8, 1, activation="relu")(x))
    return Subject(keras.Model(points, layers.Dense(5, activation="softmax")(x)), floats(rng, 6, 3))


MODELS = (autoencoder, siamese, recommender, deep_fm, highway, experts, graph, pointnet)
