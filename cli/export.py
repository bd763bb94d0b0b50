"""`fissure export`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fissure.cli import options
from fissure.engine.core.tasks import EMBEDDING

_SOURCE_HELP = (
    "timm:NAME, hf:NAME, torchvision:NAME, package.module:factory, file.py:factory, "
    "or a saved model: .pt2, .keras, .h5, .tflite, .skops or a SavedModel directory."
)


@options.add_model_flags("input", "request_format", "request_field", "response_path")
def export(
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    out: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="A torch checkpoint or .safetensors file to load.")
    ] = None,
    gradient: Annotated[
        bool, Option("--gradient", help="Export a surrogate that also outputs its input gradient.")
    ] = False,
    python: Annotated[
        Path | None, Option(metavar="FILE", help="A Python interpreter with JAX or TensorFlow installed.")
    ] = None,
    prompts: Annotated[
        list[str] | None,
        Option("--prompt", metavar="TEXT", help="For CLIP with --classes: 'a photo of a {}.' Repeatable."),
    ] = None,
    setup: Any = None,
) -> None:
    """Convert a model to ONNX with embedded preprocessing, and verify its outputs against SOURCE."""
    from rich.console import Console

    from fissure.exporters.export import export as export_model

    with Console(file=sys.stderr).status("Converting and checking"):
        result = export_model(source, out, setup, weights, gradient, python, prompts or ())

    exported_setup = result.setup
    channel_count, height, width = result.shape
    class_name_status = "named" if exported_setup.class_names else "unnamed"
    resize_options = [
        exported_setup.resize,
        exported_setup.crop_fraction and f"keeping {exported_setup.crop_fraction:.4g}",
        exported_setup.interpolation,
    ]
    print(f"Wrote {out}")
    colour_mode = "grey" if channel_count == 1 else "RGB"
    print(f"  Input   {height}×{width} {colour_mode} pixels in [0, 1], any batch size")
    gradient_note = ", and the input gradient" if gradient else ""
    if exported_setup.task == EMBEDDING:
        threshold_note = ". Attack it with --threshold" * (exported_setup.threshold is None)
        print(f"  Output  an embedding of {result.classes} values (--task embedding){threshold_note}")
    else:
        output_description = "classes" if exported_setup.is_classifier else "labels (--task multilabel)"
        print(
            f"  Output  {exported_setup.output_kind} for {result.classes} {class_name_status} "
            f"{output_description}{gradient_note}"
        )
    print(f"  Resize  {', '.join(str(option) for option in resize_options if option) or 'unspecified'}")
    print(f"  Check   relative error {result.error:.1e} against {'autograd' if gradient else 'the source'}")
