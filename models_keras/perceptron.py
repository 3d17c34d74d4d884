"""One neuron with its weights set by hand. A score above zero approves."""

import keras
import numpy as np
from keras import layers

PARAMETERS = 4


def build():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="score")], name="perceptron")
    model.set_weights([np.array([[0.4], [0.3], [-1.5]]), np.array([-2.0])])
    model.compile(keras.optimizers.SGD(0.01), "hinge")
    return model


def inputs():
    return np.array([[6, 3, 1], [6, 3, 0], [2, 5, 0], [9, 1, 1]], dtype="float32")


def targets():
    return np.array([[-1], [1], [-1], [1]], dtype="float32")
