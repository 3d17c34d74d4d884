"""Small models that between them hold every stock layer that is written."""

import keras
import numpy as np
from keras import layers as L

from tests.port.cases import FEW_STEPS, Cases, numbers

CASES = Cases()
IMAGE, SEQUENCE, VOLUME = (9, 8, 4), (7, 6), (5, 4, 6, 2)


def chain(name, shape, make, given=None):
    CASES[name] = lambda: (keras.Sequential([keras.Input(shape), *make()]), given)


def graph(name, shapes, connect, dtype="float32", given=None):
    def build():
        inputs = [keras.Input(shape, dtype=dtype) for shape in shapes]
        return keras.Model(inputs if len(inputs) > 1 else inputs[0], connect(*inputs)), given

    CASES[name] = build


def each(name, shape, first, makers, given=None):
    """Layers side by side behind one with weights, each with an output of its own."""
    graph(name, [shape], lambda x: [layer(y) for y in [first()(x)] for layer in makers()], given=given)


def masked():
    return L.Embedding(20, 6, mask_zero=True)


def dense():
    return L.Dense(6)


def conv():
    return L.Conv2D(4, 1)


NAMED = [
    name
    for name in vars(keras.activations)
    if name[0] != "_" and name not in ("get", "serialize", "deserialize", "threshold")
]
each("activations", (6,), dense, lambda: [L.Activation(name) for name in NAMED])
each(
    "rectifiers",
    IMAGE,
    conv,
    lambda: [
        L.ReLU(6),
        L.ReLU(2.5),
        L.ReLU(negative_slope=0.1),
        L.ReLU(threshold=0.5),
        L.ReLU(3, 0.2, 0.5),
        L.LeakyReLU(),
        L.ELU(0.5),
        L.Softmax(axis=1),
        L.Softmax(axis=[1, 2]),
        L.PReLU(),
        L.PReLU(shared_axes=[1, 2]),
        L.PReLU(shared_axes=[1, 2, 3]),
    ],
)
chain(
    "unusual_dense",
    (6,),
    lambda: [
        L.Dense(5, activation=L.LeakyReLU(0.1)),
        L.Dense(3, activation=lambda x: x * keras.ops.tanh(x)),
        L.Identity(),
        L.Lambda(keras.ops.sin),
        L.TernaryDense(4, activation="relu"),
        L.SpectralNormalization(L.Dense(4)),
        dense(),
    ],
)
for sizes in ((9, 8), (None, None)):
    each(
        f"convolutions_{sizes[0]}",
        (*sizes, 4),
        conv,
        lambda: [
            L.Conv2D(3, 3, 2, "same"),
            L.Conv2D(3, (2, 4), padding="same"),
            L.Conv2D(4, 3, dilation_rate=2, padding="same"),
            L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
            L.SeparableConv2D(3, 3, padding="same"),
            L.Conv2D(2, 1, 2, "same"),
            L.Conv2DTranspose(2, 4, 2, "same"),
            L.Conv2DTranspose(2, 3, 2),
            L.Conv2DTranspose(2, 2, 3),
            L.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
        ],
    )
for size in (9, 8, None):
    each(
        f"pooling_{size}",
        (size, size, 4),
        conv,
        lambda: (
            [
                pool(*settings)
                for pool in (L.MaxPooling2D, L.AveragePooling2D)
                for settings in (
                    (2, 2, "same"),
                    (3, 2, "same"),
                    (3, 1, "same"),
                    (2, 1, "same"),
                    (3, 3, "same"),
                    ((2, 3), 1),
                )
            ]
            + [L.GlobalMaxPooling2D(), L.GlobalAveragePooling2D(keepdims=True)]
        ),
    )
each(
    "one_dimension",
    (None, 6),
    lambda: L.Conv1D(4, 3, padding="causal", dilation_rate=2),
    lambda: [
        L.Conv1D(3, 4, 2, "same"),
        L.Conv1DTranspose(3, 3, 2, "same"),
        L.DepthwiseConv1D(3),
        L.SeparableConv1D(2, 3),
        L.MaxPooling1D(),
        L.AveragePooling1D(3, 2, "same"),
        L.UpSampling1D(3),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((1, 0)),
        L.GlobalMaxPooling1D(),
        L.GlobalAveragePooling1D(),
        L.SpatialDropout1D(0.2),
        L.BatchNormalization(),
    ],
)
each(
    "three_dimensions",
    VOLUME,
    lambda: L.Conv3D(3, 2, padding="same"),
    lambda: [
        L.Conv3DTranspose(2, 3, 2, "same"),
        L.MaxPooling3D(2, padding="same"),
        L.AveragePooling3D(2),
        L.UpSampling3D((1, 2, 2)),
        L.ZeroPadding3D(1),
        L.Cropping3D(1),
        L.GlobalMaxPooling3D(),
        L.GlobalAveragePooling3D(),
        L.SpatialDropout3D(0.2),
        L.BatchNormalization(),
        L.AdaptiveAveragePooling3D(2),
        L.AdaptiveMaxPooling3D(2),
    ],
)
each(
    "moves",
    IMAGE,
    conv,
    lambda: [
        L.Flatten(),
        L.Reshape((-1, 4)),
        L.Reshape((9, 32)),
        L.Reshape((3, 3, 8, 4)),
        L.Permute((2, 3, 1)),
        L.Cropping2D(((1, 2), (0, 1))),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.UpSampling2D((2, 3)),
        L.UpSampling2D(2, interpolation="bilinear"),
        L.CenterCrop(4, 5),
        L.Resizing(5, 11),
        L.Resizing(5, 11, "nearest"),
        L.Resizing(4, 6, crop_to_aspect_ratio=True),
        L.Resizing(13, 11, "bicubic"),
        L.UpSampling2D(2, interpolation="bicubic"),
        L.AdaptiveAveragePooling2D((4, 3)),
        L.AdaptiveMaxPooling2D(2),
        L.Rescaling([1, 2, 3, 4.0], 1),
    ],
)
each(
    "norms",
    IMAGE,
    conv,
    lambda: [
        L.BatchNormalization(scale=False),
        L.BatchNormalization(center=False),
        L.BatchNormalization(axis=1),
        L.BatchNormalization(trainable=False),
        L.BatchNormalization(center=False, scale=False),
        L.LayerNormalization(),
        L.LayerNormalization(axis=[1, 2, 3]),
        L.LayerNormalization(scale=False),
        L.LayerNormalization(center=False),
        L.GroupNormalization(2),
        L.GroupNormalization(-1),
        L.RMSNormalization(),
        L.UnitNormalization(),
        L.Normalization(mean=[0, 1, 2, 3], variance=[1, 2, 3, 4]),
        L.Normalization(axis=None, mean=1, variance=4, invert=True),
    ],
)
chain(
    "norm_between_convolutions", IMAGE, lambda: [conv(), L.LayerNormalization(), L.Dense(4), L.Conv2D(2, 3, groups=2)]
)
chain(
    "decoder",
    (5,),
    lambda: [
        L.Dense(24),
        L.BatchNormalization(),
        L.LeakyReLU(),
        L.Reshape((2, 3, 4)),
        L.Conv2DTranspose(2, 3, 2, "same"),
    ],
)
chain("flat_image", (36,), lambda: [L.Reshape((6, 6, 1)), conv(), L.Flatten(), L.Dropout(0.1), L.Dense(2)])
each(
    "fixed_sequences",
    SEQUENCE,
    dense,
    lambda: [
        L.EinsumDense("abc,cd->abd", (None, 4), bias_axes="d"),
        L.EinsumDense("...c,cde->...de", (2, 3), "relu", "de"),
        L.EinsumDense("abc,bcd->abd", (7, 3), bias_axes="bd"),
        L.EinsumDense("abc,bcd->ad", 3),
        L.AdaptiveAveragePooling1D(3),
        L.AdaptiveMaxPooling1D(2),
    ],
)
each(
    "noise",
    SEQUENCE,
    dense,
    lambda: [
        L.Dropout(0.3, noise_shape=(None, 1, None)),
        L.AlphaDropout(0.1),
        L.GaussianDropout(0.2),
        L.GaussianNoise(0.1),
        L.ActivityRegularization(0.1, 0.2),
    ],
)
chain(
    "augmentation",
    (12, 10, 3),
    lambda: [
        L.RandomFlip(),
        L.RandomRotation(0.1),
        L.RandomZoom(0.1, 0.2),
        L.RandomTranslation(0.1, (0, 0.2)),
        L.RandomCrop(8, 8),
        L.RandomContrast(0.2),
        L.RandomBrightness(0.1),
        conv(),
        L.SpatialDropout2D(0.1),
        L.GlobalAveragePooling2D(),
    ],
)
graph(
    "merging",
    [SEQUENCE] * 2,
    lambda a, b: [
        merge([x, y])
        for x, y in [(dense()(a), dense()(b))]
        for merge in (
            L.Add(),
            L.Subtract(),
            L.Multiply(),
            L.Average(),
            L.Maximum(),
            L.Minimum(),
            L.Concatenate(1),
            L.Dot(2),
            L.Dot(1, True),
        )
    ],
)
graph(
    "broadcast_merge",
    [IMAGE],
    lambda x: [L.Multiply()([y, L.Dense(4)(L.GlobalAveragePooling2D()(y))]) for y in [conv()(x)]],
)
graph(
    "dot_vectors",
    [(5,), SEQUENCE],
    lambda a, b: [L.Dot((1, 2))([dense()(a), b]), L.Dot(1)([L.Dense(5)(a), a]), L.RepeatVector(3)(a)],
)
each(
    "recurrent",
    (FEW_STEPS, 6),
    dense,
    lambda: [
        L.LSTM(3),
        L.LSTM(3, go_backwards=True, return_sequences=True),
        L.GRU(3, return_state=True),
        L.GRU(3, use_bias=False),
        L.SimpleRNN(3, "relu"),
        L.Bidirectional(L.GRU(2, return_sequences=True)),
        L.Bidirectional(L.LSTM(2, return_state=True), "sum"),
        L.Bidirectional(L.SimpleRNN(2, return_sequences=True), "ave"),
    ],
)
each(
    "other_cells",
    (FEW_STEPS, 6),
    dense,
    lambda: [
        L.LSTM(3, "relu"),
        L.GRU(3, reset_after=False),
        L.GRU(3, recurrent_activation="hard_sigmoid", return_sequences=True),
        L.SimpleRNN(3, "sigmoid"),
        L.LSTM(3, dropout=0.2, recurrent_dropout=0.1),
        L.GRU(3, dropout=0.2),
        L.Bidirectional(L.LSTM(2), backward_layer=L.LSTM(3, go_backwards=True)),
    ],
)
each(
    "cells",
    (None, 6),
    dense,
    lambda: [L.RNN(L.LSTMCell(3), return_state=True), L.RNN([L.GRUCell(3), L.SimpleRNNCell(2)], return_sequences=True)],
    numbers(2, FEW_STEPS, 6),
)
CASES["stateful"] = lambda: keras.Sequential([keras.Input(batch_shape=(3, 5, 2)), L.LSTM(3, stateful=True), L.Dense(1)])
graph(
    "masked",
    [(FEW_STEPS,)],
    lambda ids: [
        layer(x)
        for x in [masked()(ids)]
        for layer in (
            L.LSTM(3, return_sequences=True),
            L.GRU(3, go_backwards=True),
            L.SimpleRNN(3, return_state=True),
            L.GlobalAveragePooling1D(),
            L.BatchNormalization(),
            L.TimeDistributed(L.Dense(2)),
            L.RNN(L.GRUCell(2)),
        )
    ],
    "int32",
)
chain("masking", (None, 3), lambda: [L.Masking(), L.Dense(4), L.GRU(3)], numbers(2, FEW_STEPS, 3))
graph(
    "masked_merge",
    [(None,)],
    lambda ids: [
        L.GlobalAveragePooling1D()(merge([masked()(ids), masked()(ids)]))
        for merge in (L.Add(), L.Multiply(), L.Concatenate())
    ],
    "int32",
)
each(
    "conv_lstm",
    (3, 6, 5, 2),
    L.Identity,
    lambda: [
        L.ConvLSTM2D(2, 3, return_state=True),
        L.Bidirectional(L.ConvLSTM2D(2, 2, padding="same", return_sequences=True)),
    ],
)
chain("conv_lstm_1d", (3, 6, 2), lambda: [L.ConvLSTM1D(4, 3, strides=2)])
chain("conv_lstm_3d", (3, 4, 5, 4, 2), lambda: [L.ConvLSTM3D(3, 2)])
chain(
    "frames",
    (None, 8, 8, 2),
    lambda: (
        [
            L.TimeDistributed(layer)
            for layer in (L.Conv2D(3, 3, activation="relu"), L.MaxPooling2D(), L.Flatten(), L.Dense(4))
        ]
        + [L.GRU(3)]
    ),
    numbers(2, FEW_STEPS, 8, 8, 2),
)
chain(
    "frames_by_model",
    (3, 8, 8, 2),
    lambda: [
        L.TimeDistributed(keras.Sequential([L.Conv2D(3, 3), L.BatchNormalization(), L.GlobalMaxPooling2D()])),
        L.GRU(3),
    ],
)
chain(
    "frames_normed",
    (3, 8, 8, 2),
    lambda: [L.TimeDistributed(conv()), L.TimeDistributed(L.BatchNormalization()), L.Flatten(), dense()],
)
graph(
    "attention",
    [(None, 6), (None, 4)],
    lambda a, b: [
        L.MultiHeadAttention(2, 3)(a, a, use_causal_mask=True),
        L.MultiHeadAttention(2, 3, dropout=0.1, use_bias=False)(a, a),
        *L.MultiHeadAttention(2, 4, 5, output_shape=3)(a, b, return_attention_scores=True),
        L.GroupQueryAttention(3, 4, 2)(a, a, use_causal_mask=True),
    ],
)
graph(
    "attention_over_images",
    [IMAGE],
    lambda x: [L.MultiHeadAttention(2, 2)(x, x), L.MultiHeadAttention(2, 2, attention_axes=1)(x, x)],
)
graph(
    "masked_attention",
    [(None,)],
    lambda ids: [
        result
        for x in [masked()(ids)]
        for result in (
            L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
            L.MultiHeadAttention(2, 3, dropout=0.1)(x, x),
            L.Attention()([x, x]),
        )
    ],
    "int32",
)
graph(
    "single_heads",
    [(None, 6)] * 2,
    lambda a, b: [
        result
        for x in [dense()(a)]
        for result in (
            L.Attention(True)([x, b], use_causal_mask=True),
            L.Attention(True, "concat", 0.1)([x, b]),
            *L.AdditiveAttention()([x, b, b], return_attention_scores=True),
        )
    ],
)
graph(
    "reversible",
    [(5,)],
    lambda ids: [table(dense()(table(ids)), reverse=True) for table in [L.ReversibleEmbedding(20, 6)]],
    "int32",
)
chain("pipeline", (6, 6, 3), lambda: [L.Pipeline([L.Rescaling(2), L.AutoContrast()]), conv()])
chain("mel", (200,), lambda: [L.MelSpectrogram(64, 32, num_mel_bins=8), dense()])
chain("stft", (64, 1), lambda: [L.STFTSpectrogram("magnitude", 16, 8, window=None, scaling=None), dense()])
graph(
    "categories",
    [(3,)],
    lambda x: [
        L.Embedding(9, 2)(L.IntegerLookup(vocabulary=[7, 3, 12], num_oov_indices=2, mask_token=0)(x)),
        dense()(L.IntegerLookup(vocabulary=[7, 3], output_mode="count")(x)),
        L.Embedding(9, 2)(L.Hashing(9)(x)),
    ],
    "int32",
)
graph(
    "encodings",
    [(3,)],
    lambda x: [dense()(L.CategoryEncoding(5, mode)(x)) for mode in ("one_hot", "multi_hot", "count")],
    "int32",
)
graph(
    "bins",
    [(3,)],
    lambda x: [
        L.Embedding(4, 2)(L.Discretization([-1, 0, 0.5])(x)),
        dense()(L.Discretization([0.0], output_mode="one_hot")(x)),
    ],
)
graph(
    "strings",
    [(2,)],
    lambda x: [
        L.Embedding(9, 2)(L.StringLookup(vocabulary=["a", "b'\"", "é"], mask_token="", num_oov_indices=3)(x)),
        L.Embedding(9, 2)(L.Hashing(9)(x)),
        dense()(L.StringLookup(vocabulary=["a", "c"], output_mode="multi_hot")(x)),
    ],
    "string",
)


def text(**settings):
    texts = np.array(["The cat, the DOG!", "a É cat\tsat", "dog", "no word is known here at all"], object)
    vectorize = L.TextVectorization(**settings)
    vectorize.adapt(list(texts[:3]))
    is_ids = settings.get("output_mode", "int") == "int"
    rest = [masked(), L.GlobalAveragePooling1D()] if is_ids else []
    return keras.Sequential([keras.Input((), dtype="string"), vectorize, *rest, dense()]), texts


CASES["text"] = lambda: text(output_sequence_length=5)
CASES["characters"] = lambda: text(split="character", standardize=None)
CASES["tf_idf"] = lambda: text(output_mode="tf_idf", ngrams=2)
chain(
    "channels_first",
    (3, 8, 7),
    lambda: [
        L.ZeroPadding2D(1, "channels_first"),
        L.DepthwiseConv2D(3, data_format="channels_first"),
        L.BatchNormalization(axis=1),
        L.MaxPooling2D(data_format="channels_first"),
        L.Flatten("channels_first"),
        dense(),
    ],
)
