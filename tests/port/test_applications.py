"""One member of each family in `keras.applications`. It takes minutes, so it runs only with PARITY_APPLICATIONS=1."""

import os

import keras
import numpy as np
import pytest

import parity

pytestmark = pytest.mark.skipif(os.environ.get("PARITY_APPLICATIONS") != "1", reason="set PARITY_APPLICATIONS=1")

MEMBERS = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet
    MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception""".split()


@pytest.mark.parametrize("name", MEMBERS)
def test_an_application_is_written_and_matches(name, tmp_path):
    keras.utils.set_random_seed(0)
    size = 75 if "ception" in name else 64
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3))
    images = np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype("float32")

    report = parity.port(model, tmp_path / "port.py", images)

    assert report.ok, report
    assert name != "ResNet50" or len((tmp_path / "port.py").read_text().splitlines()) <= 120
