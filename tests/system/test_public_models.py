"""Third-party classifiers, compared with bare onnxruntime under their published preprocessing."""

import csv

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image

from fissure.engine import InputError, evaluate, inspect


def convert_to_nchw(images):
    return images.transpose(0, 3, 1, 2)


def normalise_cifar(images):
    return convert_to_nchw((images / 255 - [0.4914, 0.4822, 0.4465]) / [0.2471, 0.2435, 0.2616])


def predict_with_onnxruntime(model_path, inputs):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    (model_input,) = session.get_inputs()
    dtype = np.float16 if "float16" in model_input.type else np.float32
    outputs = [session.run(None, {model_input.name: image[None].astype(dtype)})[0] for image in inputs]
    return [int(output.argmax() if output.size > 1 else output.item()) for output in outputs]


def load_test_rows(shared_data, dataset_name):
    with np.load(shared_data / f"{dataset_name}_test.npz") as archive:
        return archive["x"][1000:1100], archive["y"][1000:1100]


@pytest.mark.parametrize(
    ("name", "preprocess", "prepare_inputs"),
    [
        ("mnist_zoo8_cntk", "unit", lambda x: convert_to_nchw(x / 255)),
        ("mnist_keras_rank3", "unit", lambda x: x[..., 0] / 255),
        ("mnist_sklearn_zipmap", "unit", lambda x: x.reshape(-1, 784) / 255),
        ("mnist_sklearn_zipmap", "byte", lambda x: x.reshape(-1, 784)),
        ("cifar10_resnet2b_adv", "cifar10", normalise_cifar),
        ("cifar10_mnbab_sadv8", "cifar10", normalise_cifar),
        ("cifar10_marabou_small_nhwc", "unit", lambda x: x / 255),
    ],
)
def test_clean_predictions_match_onnxruntime_and_attack_succeeds(
    shared_data, name, preprocess, prepare_inputs
):
    model_path, (images, labels) = (
        shared_data / "onnx" / f"{name}.onnx",
        load_test_rows(shared_data, name.partition("_")[0]),
    )
    images = images[:, ::-1, ::-1] if "sklearn" in name else images
    attack_run = evaluate(
        model_path,
        images,
        labels=labels,
        preprocess=preprocess,
        eps="60/255" if "mnist" in name else "12/255",
        budget=150,
    )
    assert [result.clean_prediction for result in attack_run.results] == predict_with_onnxruntime(
        model_path, prepare_inputs(images)
    )
    assert attack_run.summary["verdict"] == "complete" and attack_run.summary["fooled"] >= 10
    assert attack_run.summary["preflight"]["facts"]["batches"].startswith("any size")


@pytest.mark.parametrize("flags", [{}, {"preprocess": "unit"}], ids=str)
def test_model_that_expects_reversed_pixels_raises_input_error(shared_data, flags):
    images, labels = load_test_rows(shared_data, "mnist")
    with pytest.raises(InputError, match="when the pixels are reversed"):
        evaluate(shared_data / "onnx" / "mnist_sklearn_zipmap.onnx", images, labels=labels, **flags)


def test_caffe_preprocessing_and_label_offset_are_inferred_jointly(shared_data, tmp_path):
    model_path, image_directory = (
        shared_data / "onnx" / "imagenet_squeezenet_fp16.onnx",
        shared_data / "nips17" / "tune",
    )
    label_rows = csv.DictReader(image_directory.with_suffix(".csv").read_text().splitlines())
    (tmp_path / "labels.csv").write_text(
        "".join(f"{row['image']},{int(row['label']) + 1}\n" for row in label_rows)
    )
    run = evaluate(
        model_path, image_directory, labels=tmp_path / "labels.csv", eps="16/255", budget=20, limit=20
    )

    settings = run.summary["settings"]
    assert (settings["preprocessing"]["name"], settings["label_offset"]) == ("caffe", -1)
    resized_images = [
        Image.open(image_directory / r.image).resize((224, 224), Image.Resampling.BILINEAR)
        for r in run.results
    ]
    inputs = convert_to_nchw(np.array(resized_images)[..., ::-1] - [104, 117, 123])
    assert [result.clean_prediction for result in run.results] == predict_with_onnxruntime(model_path, inputs)
    assert run.summary["fooled"] >= 5


@pytest.mark.parametrize(
    ("name", "preprocess"),
    [
        ("mnist_zoo8_cntk", "unit"),
        ("mnist_keras_rank3", "unit"),
        ("mnist_sklearn_zipmap", "unit"),
        ("mnist_sklearn_zipmap", "byte"),
        ("cifar10_resnet2b_adv", "cifar10"),
        ("cifar10_mnbab_sadv8", "cifar10"),
        ("cifar10_marabou_small_nhwc", "unit"),
    ],
)
def test_correct_setup_causes_no_refusal_or_setup_fault(shared_data, name, preprocess):
    model_path, (images, labels) = (
        shared_data / "onnx" / f"{name}.onnx",
        load_test_rows(shared_data, name.partition("_")[0]),
    )
    images = images[:, ::-1, ::-1] if "sklearn" in name else images
    for subset, is_labelled in [
        (slice(40), True),
        (labels == 1, True),
        (labels == 1, False),
        (slice(1), False),
    ]:
        subset_labels = labels[subset] if is_labelled else None
        report = inspect(model_path, images[subset], labels=subset_labels, preprocess=preprocess)
        assert report.refusal is None and not any(
            "failed attack is inconclusive" in cause for cause in report.doubts
        )
