"""Models of images."""

import keras
from keras import layers, ops

from tests.mutation.models.subject import Subject, floats, ids, trained


def lenet(rng):
    stack = [
        keras.Input((14, 14, 1)),
        layers.Rescaling(1 / 127.5, offset=-1),
        layers.Conv2D(4, 3, activation="tanh"),
        layers.AveragePooling2D(2),
        layers.Conv2D(6, 3, activation="tanh"),
        layers.MaxPooling2D(2),
        layers.Flatten(),
        layers.Dense(10, activation="relu"),
        layers.Dense(5, activation="softmax"),
    ]
    return Subject(keras.Sequential(stack), ids(rng, 256, 14, 14, 1).astype("float32"))


def resnet(rng):
    def conv(x, filters, size, strides=1):
        x = layers.Conv2D(filters, size, strides, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    image = keras.Input((8, 8, 3))
    x = layers.ReLU()(conv(image, 4, 3))
    y = conv(layers.ReLU()(conv(x, 6, 3, 2)), 6, 3)
    x = layers.ReLU()(layers.Add()([conv(x, 6, 1, 2), y]))
    model = keras.Model(image, layers.Dense(5)(layers.GlobalAveragePooling2D()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return trained(model, floats(rng, 8, 8, 3), ids(rng, 5), keras.optimizers.SGD(0.1, momentum=0.9), loss)


def unet(rng):
    image = keras.Input((None, None, 3))
    skip = layers.Conv2D(4, 3, padding="same", activation="relu")(image)
    x = layers.Conv2D(6, 3, padding="same", activation="relu")(layers.MaxPooling2D(2)(skip))
    x = layers.Concatenate()([layers.Conv2DTranspose(4, 2, strides=2)(x), skip])
    x = layers.Conv2D(4, 3, padding="same", activation="relu")(x)
    return Subject(keras.Model(image, layers.Conv2D(2, 1, activation="sigmoid")(x)), floats(rng, 6, 8, 3))


def mobilenet(rng):
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, strides=2, padding="same", activation="hard_silu")(image)
    y = layers.ReLU(6.0)(layers.Conv2D(8, 1)(x))
    y = layers.DepthwiseConv2D(3, padding="same", use_bias=False)(y)
    y = layers.ReLU(6.0)(layers.BatchNormalization()(y))
    x = layers.GlobalAveragePooling2D()(layers.Add()([x, layers.Conv2D(4, 1)(y)]))
    model = keras.Model(image, layers.Dense(5, activation="softmax")(layers.Dropout(0.2)(x)))
    optimizer = keras.optimizers.RMSprop(0.01)
    return trained(model, floats(rng, 8, 8, 3), ids(rng, 5), optimizer, "sparse_categorical_crossentropy")


def squeeze_excite(rng):
    image = keras.Input((6, 6, 3))
    x = layers.Conv2D(8, 3, padding="same", activation="silu")(image)
    gate = layers.Dense(2, activation="relu")(layers.GlobalAveragePooling2D()(x))
    gate = layers.Reshape((1, 1, 8))(layers.Dense(8, activation="sigmoid")(gate))
    x = layers.Conv2D(4, 1)(layers.Multiply()([x, gate]))
    return Subject(keras.Model(image, layers.Dense(3)(layers.GlobalMaxPooling2D()(x))), floats(rng, 6, 6, 3))


def densenet(rng):
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, use_bias=False)(layers.ZeroPadding2D(1)(image))
    for _ in range(2):
        y = layers.Activation("relu")(layers.GroupNormalization(2)(x))
        x = layers.Concatenate()([x, layers.Conv2D(2, 3, padding="same")(y)])
    x = layers.AveragePooling2D(2)(layers.Conv2D(5, 1)(x))
    return Subject(keras.Model(image, layers.Dense(3)(layers.Flatten()(x))), floats(rng, 8, 8, 3))


def inception(rng):
    image = keras.Input((7, 7, 3))
    x = layers.Conv2D(4, 3, activation="relu")(image)
    wide = layers.Conv2D(3, (1, 3), padding="same", activation="relu")(x)
    branches = [
        layers.Conv2D(2, 1, activation="relu")(x),
        layers.Conv2D(3, (3, 1), padding="same", activation="relu")(wide),
        layers.Conv2D(2, 1, activation="relu")(layers.AveragePooling2D(3, 1, padding="same")(x)),
    ]
    x = layers.MaxPooling2D(3, 2)(layers.Concatenate()(branches))
    x = layers.Dense(4, activation="softmax")(layers.GlobalAveragePooling2D()(x))
    return Subject(keras.Model(image, x), floats(rng, 7, 7, 3))


def xception(rng):
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, padding="same", activation="elu")(image)
    y = layers.SeparableConv2D(6, 3, padding="same", activation="relu")(x)
    y = layers.MaxPooling2D(3, 2, padding="same")(layers.SeparableConv2D(6, 3, padding="same", dilation_rate=2)(y))
    x = layers.Add()([y, layers.Conv2D(6, 1, strides=2)(x)])
    return Subject(keras.Model(image, layers.Dense(3)(layers.GlobalAveragePooling2D()(x))), floats(rng, 8, 8, 3))


class LayerScale(layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape=shape[-1:], initializer=keras.initializers.Constant(0.1), name="gamma")

    def call(self, x):
        return x * self.gamma


def convnext(rng):
    image = keras.Input((8, 8, 3))
    x = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(6, 2, strides=2)(image))
    y = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(6, 3, padding="same", groups=6)(x))
    y = LayerScale()(layers.Dense(6)(layers.Dense(12, activation="gelu")(y)))
    x = layers.GlobalAveragePooling2D()(layers.Add()([x, y]))
    return Subject(keras.Model(image, layers.Dense(3)(x)), floats(rng, 8, 8, 3))


class ClassToken(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, shape[2]), initializer="random_normal", name="token")
        self.positions = self.add_weight(shape=(shape[1] + 1, shape[2]), initializer="random_normal", name="positions")

    def call(self, x):
        return ops.concatenate([ops.tile(self.token, (ops.shape(x)[0], 1, 1)), x], axis=1) + self.positions


def vit(rng):
    image = keras.Input((6, 4, 3))
    x = ClassToken()(layers.Reshape((6, 8))(layers.Conv2D(8, 2, strides=2)(image)))
    y = layers.LayerNormalization(epsilon=1e-6)(x)
    x = x + layers.MultiHeadAttention(2, 4)(y, y)
    x = x + layers.Dense(8)(layers.Dense(12, activation="gelu")(layers.LayerNormalization(epsilon=1e-6)(x)))
    model, loss = keras.Model(image, layers.Dense(3)(x[:, 0])), keras.losses.BinaryCrossentropy(from_logits=True)
    return trained(model, floats(rng, 6, 4, 3), ids(rng, 2, 3).astype("float32"), keras.optimizers.SGD(0.05), loss)


def generator(rng):
    stack = [
        keras.Input((5,)),
        layers.Dense(24, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.LeakyReLU(0.2),
        layers.Reshape((2, 2, 6)),
        layers.Conv2DTranspose(4, 4, strides=2, padding="same"),
        layers.LeakyReLU(0.2),
        layers.UpSampling2D(2),
        layers.Conv2D(3, 3, padding="same", activation="tanh"),
    ]
    optimizer = keras.optimizers.Adam(2e-4, beta_1=0.5)
    return trained(keras.Sequential(stack), floats(rng, 5), floats(rng, 8, 8, 3), optimizer, "mae")


def super_resolution(rng):
    image = keras.Input((None, None, 3))
    x = layers.PReLU(shared_axes=(1, 2))(layers.Conv2D(4, 3, padding="same")(image))
    x = x + 0.1 * layers.Conv2D(4, 3, padding="same")(x)
    x = layers.Conv2D(3, 3, padding="same")(layers.UpSampling2D(2, interpolation="bilinear")(x))
    return Subject(keras.Model(image, ops.clip(x, 0.0, 1.0)), floats(rng, 4, 5, 3))


MODELS = (
    *(lenet, resnet, unet, mobilenet, squeeze_excite, densenet, inception, xception, convnext, vit),
    *(generator, super_resolution),
)
