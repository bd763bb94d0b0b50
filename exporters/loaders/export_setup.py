"""Validation of a source's setup, and construction of the exported model's setup."""

from collections.abc import Callable
from dataclasses import replace

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.core.preprocessing import PRESETS, Preprocessing
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import describe_error


def require_preprocessing(setup: Setup) -> Preprocessing:
    if setup.preprocessing is None:
        raise InputError(
            "The model does not specify its preprocessing. "
            f"Pass --preprocess ({', '.join(PRESETS)}), or --mean and --std."
        )
    return setup.preprocessing


def require_size(setup: Setup) -> tuple[int, int]:
    if setup.size is None:
        raise InputError("The model does not specify its input size. Pass --size H,W.")
    return setup.size


def find_accepted_shape(
    get_output_shape: Callable[[Shape], tuple[int, ...]],
    preprocessing: Preprocessing,
    size: tuple[int, int],
    channel_counts: tuple[int, ...] = (3, 1),
) -> Shape:
    """Return the first input shape that the model accepts. `get_output_shape` uses a batch size of 2."""
    failures = []
    for channel_count in channel_counts:
        try:
            if not preprocessing.supports_channels(channel_count):
                raise ValueError(
                    f"{preprocessing.flags} is for another number of channels, not {channel_count}"
                )
            output_shape = get_output_shape((channel_count, *size))
            if output_shape[:1] != (2,) or sum(length > 1 for length in output_shape[1:]) > 1:
                raise ValueError(f"a batch of 2 images produced an output of shape {output_shape}")
            return (channel_count, *size)
        except InputError:
            raise
        except Exception as error:
            failures.append(f"\n  With {channel_count} channel(s): {describe_error(error)}")
    raise InputError(
        f"The model does not classify {size[0]}×{size[1]} images. "
        "Check --size, --layout and the preprocessing." + "".join(failures)
    )


def create_exported_setup(setup: Setup, shape: Shape, output_kind: str | None) -> Setup:
    """Return the setup of a model that embeds its preprocessing and layout conversion."""
    embedded_fields = dict.fromkeys(("mean", "std", "channels", "layout", "output"))
    return replace(setup, **embedded_fields, preprocess="unit", size=shape[1:], output_kind=output_kind)
