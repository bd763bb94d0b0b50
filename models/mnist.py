"""LeNet-5, and the three MNIST classifiers of the TREMBA paper (Table 12), without the final softmax."""

from torch import nn

from fissure.engine.model_setup import Setup


class _DigitClassifier(nn.Sequential):
    input_shape = (1, 28, 28)
    fissure_setup = Setup(preprocess="unit", class_names=tuple("0123456789"))


def _build_conv_layer(input_size: int, output_size: int, kernel_size: int, padding: int = 0) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_size, output_size, kernel_size, padding=padding), nn.ReLU(inplace=True)
    )


def _build_dense_layer(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(input_size, output_size), nn.ReLU(inplace=True))


def lenet() -> nn.Module:
    return _DigitClassifier(
        _build_conv_layer(1, 6, 5, padding=2),
        nn.MaxPool2d(2),
        _build_conv_layer(6, 16, 5),
        nn.MaxPool2d(2),
        _build_dense_layer(16 * 5 * 5, 120),
        _build_dense_layer(120, 84),
        nn.Linear(84, 10),
    )


def convnet1() -> nn.Module:
    return _DigitClassifier(
        _build_conv_layer(1, 64, 5),
        nn.MaxPool2d(2),
        _build_conv_layer(64, 64, 5),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        _build_dense_layer(64 * 4 * 4, 128),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def convnet2() -> nn.Module:
    return _DigitClassifier(
        _build_conv_layer(1, 16, 3),
        _build_conv_layer(16, 16, 3),
        nn.MaxPool2d(2),
        _build_conv_layer(16, 32, 3),
        _build_conv_layer(32, 32, 3),
        _build_conv_layer(32, 32, 3),
        nn.MaxPool2d(2),
        _build_dense_layer(32 * 3 * 3, 512),
        nn.Linear(512, 10),
    )


def fcnet() -> nn.Module:
    return _DigitClassifier(_build_dense_layer(28 * 28, 512), nn.Linear(512, 10))
