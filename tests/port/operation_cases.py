"""Rarer raw operations, many to a model. Each function returns a model and its inputs."""

import keras
import tensorflow as tf
from keras import layers as L
from keras import ops
from tf_keras import backend as K

from tests.port.cases import FEW_STEPS, Cases, numbers

CASES = Cases()
KERNEL = numbers(3, 3, 3, 4)
WARP = [0.9, 0.2, 0.3, -0.1, 1.1, 0.6, 0.01, 0]


def code(shape, first=lambda: L.Dense(6), length=FEW_STEPS):
    """The function becomes a layer, behind one that has weights. `length` is the size of a free axis."""

    def register(function):
        class Code(L.Layer):
            def call(self, x):
                return tf.nest.flatten(function(x))

        def build():
            inputs = keras.Input(shape)
            model = keras.Model(inputs, Code()(first()(inputs)))
            return model, numbers(3, *(size or length for size in shape))

        CASES[function.__name__] = build

    return register


def image():
    return L.Conv2D(3, 1, activation="sigmoid")


@code((5, 4))
def lookups(x):
    ids = tf.argmax(x[..., :5], -1, tf.int32)
    return [
        tf.gather_nd(x, ids[..., None], batch_dims=1),
        tf.gather(x, ids, axis=2, batch_dims=1),
        tf.reverse_sequence(x, ids[:, 0] + 1, 1, 0),
        x[..., :5] * tf.one_hot(ids, 5, 0.9, 0.1),
        x * ops.slice_update(ops.stop_gradient(x), [0, 1, 1], ops.stop_gradient(x[:, :2, :3])),
        tf.linalg.set_diag(x, 2 * x[..., 0]),
        tf.math.unsorted_segment_max(tf.transpose(x, [1, 0, 2]), [0, 1, 0, -1, 2], 3),
        tf.math.unsorted_segment_mean(tf.transpose(x, [1, 0, 2]), [-2, 1, 0, 1, -1], 3),
        ops.rearrange(x, "b t (h d) -> b h t d", h=2),
    ]


@code((5, 4))
def statistics(x):
    return [
        tf.math.cumprod(tf.sigmoid(x), 1, exclusive=True, reverse=True),
        tf.math.cumulative_logsumexp(x, -1),
        ops.prod(ops.tanh(x), (1, 2)),
        ops.quantile(x, 0.3, (1, 2)),
        ops.average(x, -1, ops.exp(x)),
        tf.nn.weighted_moments(x, [1], tf.exp(x)),
        tf.clip_by_norm(x, 2.0, [2]),
        tf.linalg.normalize(x, axis=-1),
        tf.linalg.svd(x, compute_uv=False),
        tf.nn.crelu(x),
        tf.math.polyval([1.0, 2.0, 3.0], x),
        tf.nn.weighted_cross_entropy_with_logits(tf.sigmoid(x[:, ::-1]), x, 2.0),
        ops.binary_crossentropy(x[:, ::-1], ops.sigmoid(x) / 2),
    ]


@code((None, 2), first=lambda: L.Dense(1), length=40)
def signals(x):
    x = x[..., 0]
    spectrum = tf.abs(tf.signal.stft(x, 15, 7, pad_end=True))
    mel = tf.tensordot(spectrum, tf.signal.linear_to_mel_weight_matrix(3, 9), 1)
    return [
        tf.signal.mfccs_from_log_mel_spectrograms(mel),
        tf.signal.inverse_stft(tf.signal.stft(x, 12, 4, 16, tf.signal.hamming_window), 12, 4, 16),
        ops.stft(x, 15, 8, 20),
        tf.signal.idct(x, norm="ortho"),
    ]


def unpooled(x):
    values, places = tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=True)
    flat = tf.scatter_nd(tf.reshape(places, (-1, 1)), tf.reshape(values, [-1]), [tf.size(x, tf.int64)])
    return tf.reshape(flat, tf.shape(x))


@code((6, 8, 2), first=image)
def pictures(x):
    return [
        tf.image.rgb_to_yuv(x),
        tf.image.resize(x, (3, 4), "bicubic", antialias=True),
        x * ops.image.affine_transform(ops.stop_gradient(x), ops.array(WARP), fill_mode="reflect"),
        unpooled(x),
        tf.image.per_image_standardization(x),
        tf.image.sobel_edges(x),
        tf.image.total_variation(x),
        tf.image.ssim(x, x**2, 1.0, 3),
        tf.image.adjust_contrast(x, 1.5),
        tf.image.resize_with_crop_or_pad(x, 9, 5),
        tf.image.pad_to_bounding_box(tf.image.central_crop(x, 0.5), 1, 2, 9, 11),
        tf.compat.v1.image.resize_bilinear(x, (9, 5), align_corners=True),
    ]


@code((6, 8, 2), first=image)
def keras_2_backend(x):
    return [
        K.conv2d(x, KERNEL, (2, 2), "same"),
        K.separable_conv2d(x, KERNEL[..., :1], KERNEL[:1, :1]),
        K.conv2d_transpose(x, KERNEL.swapaxes(2, 3), (K.shape(x)[0], 11, 16, 4), (2, 2), "same"),
        K.pool2d(x, (3, 3), padding="same", pool_mode="avg"),
        K.resize_images(x, 2, 2, "channels_last"),
        K.switch(x > 0.5, x, -x),
        K.switch(K.max(x) > 0, 2 * x, -x),
        K.mean(x, tf.range(1, 3)),
        x + K.ones((3,)),
    ]


@tf.custom_gradient
def straight_through(x):
    return tf.sign(x), lambda gradient: gradient * tf.cast(tf.abs(x) < 1, x.dtype)


@code((None, 4))
def callbacks(x):
    steps = ops.swapaxes(x, 0, 1)
    return [
        straight_through(x),
        ops.cond(ops.max(x) > 0, lambda: 2 * x, lambda: ops.sin(x)),
        tf.cond(tf.shape(x)[1] > 5, lambda: x[:, :5], lambda: 3 * x),
        tf.map_fn(lambda pair: tf.matmul(pair[0], pair[1], True), (x, 2 * x), fn_output_signature=tf.float32),
        tf.scan(lambda state, row: tf.tanh(state + row), steps, tf.zeros_like(steps[0]), reverse=True),
        ops.scan(lambda state, row: (state / 2 + row, state * row), 1 + steps[0], steps),
    ]
