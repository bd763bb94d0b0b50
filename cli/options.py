"""Options that several commands share."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fissure.engine.core.parsing import parse_numbers, parse_size

if TYPE_CHECKING:
    from fissure.engine.model_setup import Setup


def _create_option(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, help=description)


Model = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, file.py:function, or an inference server URL.")
]
DATA_HELP = "A directory (flat, or a subdirectory per class), one image, or a zip, tar, Parquet or .npz file."
Labels = Annotated[
    Path | None,
    _create_option(
        "FILE", "A CSV, JSON or JSON Lines file with each image's class index or name, or `none`."
    ),
]
LabelOffset = Annotated[
    int | None, Option(metavar="N", help="Add N to every label. Default: selected by accuracy.")
]
LabelReading = Annotated[
    str | None,
    _create_option(
        "NAME",
        "The mapping from labels to classes, such as folder-number or folder-order. Default: by accuracy.",
    ),
]
TrustSetup = Annotated[
    bool, Option("--trust-setup", help="Continue even if the preflight detects a misconfiguration.")
]
Device = Annotated[
    str,
    _create_option("NAME", "auto, cpu, cuda, or another onnxruntime provider, such as tensorrt or coreml."),
]
MaxRate = Annotated[
    float | None, Option(metavar="R", help="Limit a server or a callable to R queries per second.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]

Preprocess = Annotated[
    str | None,
    _create_option("NAME", "unit (0..1), byte (0..255), symmetric, imagenet, caffe, cifar10, mnist or clip."),
]
Mean = Annotated[
    str | None, _create_option("A,B,C", "Normalisation mean. Values above 1 imply pixels in 0..255.")
]
Std = Annotated[
    str | None, _create_option("A,B,C", "Normalisation standard deviation, applied after --mean.")
]
Channels = Annotated[str | None, _create_option("rgb|bgr", "The channel order of the model's input.")]
Size = Annotated[str | None, _create_option("H,W", "The input size, for a model with a dynamic input shape.")]
Resize = Annotated[
    str | None, _create_option("crop|stretch", "How images are resized to the input size. Default: crop.")
]
CropFraction = Annotated[
    float | None, Option(metavar="F", help="Centre-crop fraction. A value above 1 pads the image.")
]
Interpolation = Annotated[
    str | None, _create_option("NAME", "nearest, box, bilinear, hamming, bicubic or lanczos.")
]
Layout = Annotated[
    str | None, _create_option("nchw|nhwc", "The order of the input's axes, if its shape is ambiguous.")
]
Input = Annotated[
    str | None,
    _create_option("NAME:TYPE:SHAPE", "The input tensor, if a server has no metadata: x:FP32:N,3,224,224."),
]
Output = Annotated[
    str | None,
    _create_option("NAME", "The output that contains the class scores, or a server's LABELS,SCORES."),
]
OutputKind = Annotated[
    str | None, _create_option("KIND", "logits, log-probabilities, probabilities, sigmoid, logit or label.")
]
Task = Annotated[
    str | None,
    _create_option("NAME", "classification (the default), multilabel or embedding: docs/tasks.md."),
]
Threshold = Annotated[
    str | None,
    _create_option(
        "T|T,T,...|FILE", "Decision threshold for a binary output, each label, or embedding similarity."
    ),
]
Classes = Annotated[
    Path | None, _create_option("FILE", "Class names in the model's order: one per line, or JSON.")
]
RequestFormat = Annotated[
    str | None, _create_option("multipart|raw|base64", "The image upload encoding. Default: multipart.")
]
RequestField = Annotated[
    str | None, _create_option("NAME", "The form field (default: file) or JSON path (image) of the image.")
]
ResponsePath = Annotated[
    str | None, _create_option("A.B", "The prediction's path in the JSON response. Default: inferred.")
]

_SETUP_FLAGS = {
    "classes": Classes, "preprocess": Preprocess, "mean": Mean, "std": Std, "channels": Channels,
    "size": Size, "resize": Resize, "crop_fraction": CropFraction, "interpolation": Interpolation,
    "layout": Layout, "input": Input, "output": Output, "output_kind": OutputKind, "threshold": Threshold,
    "request_format": RequestFormat, "request_field": RequestField, "response_path": ResponsePath,
    "task": Task,
}  # fmt: skip

type Command = Callable[..., None]


def add_model_flags(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `setup` parameter with the model flags."""
    flags = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)
        for name, annotation in _SETUP_FLAGS.items()
        if name not in excluded_names
    ]

    def decorate_command(command: Command) -> Command:
        def invoke_command(**arguments: Any) -> None:
            command(setup=build_setup(**{flag.name: arguments.pop(flag.name) for flag in flags}), **arguments)

        declared_parameters = signature(command).parameters.values()
        parameters = [
            expanded_parameter
            for declared_parameter in declared_parameters
            for expanded_parameter in (flags if declared_parameter.name == "setup" else [declared_parameter])
        ]
        invoke_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        invoke_command.__name__, invoke_command.__doc__ = command.__name__, command.__doc__
        return invoke_command

    return decorate_command


def build_setup(**flags: Any) -> Setup:
    """Build a `Setup` from the model flags in `flags`. Other keys are ignored."""
    from fissure.engine.data.labels import read_class_names
    from fissure.engine.model_setup import Setup

    setup_values = {name: flags[name] for name in _SETUP_FLAGS if flags.get(name) is not None}
    for name in setup_values.keys() & {"mean", "std"}:
        setup_values[name] = parse_numbers(setup_values[name], f"--{name}")
    if "size" in setup_values:
        setup_values["size"] = parse_size(setup_values["size"])
    if "classes" in setup_values:
        setup_values["class_names"] = read_class_names(setup_values.pop("classes"))
    return Setup.from_values(setup_values)
