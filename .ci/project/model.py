"""A small Keras model. Run as a script, this saves it with Keras 2."""

import keras


def build(library=keras):
    layers = library.layers
    return library.Sequential([library.Input((6,)), layers.Dense(5, activation="relu"), layers.Dense(3)])


if __name__ == "__main__":
    import tf_keras

    build(tf_keras).save("keras-2.h5")
