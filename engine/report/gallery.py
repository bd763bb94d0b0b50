"""The report's example images. The run stores their clean images, so the report needs no dataset."""

import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import UnreadableImageError
from fissure.engine.data import image_codec
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import count_cores
from fissure.engine.results.result import Result
from fissure.engine.results.run import GALLERY, Run
from fissure.engine.threat.pipeline import InputPipeline

_MAX_EXAMPLE_COUNT = 8
_MAX_SIDE = 256  # limits 24 incompressible images to 6.3 MB of HTML


class Example(NamedTuple):
    result: Result
    clean_url: str
    perturbation_url: str
    adversarial_url: str
    gain: float
    """The factor by which the displayed perturbation is amplified."""


def select_examples(run: Run) -> list[Result]:
    """Select successes at evenly spaced ranks of query count or minimal eps, for an unbiased sample."""
    successes = sorted(
        (result for result in run.results if result.file),
        key=attrgetter("linf" if "eps_curve" in run.summary else "queries"),
    )
    indices = np.linspace(0, len(successes) - 1, min(len(successes), _MAX_EXAMPLE_COUNT)).round().astype(int)
    return [successes[index] for index in indices]


def get_clean_image_path(result: Result) -> str:
    return f"{GALLERY}/{PurePosixPath(result.file or '').name}"


def _get_adversarial_input_path(run: Run, result: Result) -> str | None:
    """The model's input for a success. With `--perturb source` it differs from the saved file."""
    if not run.summary["settings"].get("perturb"):
        return result.file
    return get_clean_image_path(result).removesuffix(".png") + ".adversarial.png"


def save_example_images(run: Run, images: ImageDataset, pipeline: InputPipeline) -> None:
    """Save the model's inputs that the report shows and `adversarial/` lacks."""
    assert run.directory
    directory, is_eight_bit, written_paths = run.directory, pipeline.eight_bit, set()
    (directory / GALLERY).mkdir(exist_ok=True)

    def save_image(file: str | None, image: Floats) -> None:
        written_paths.add(path := directory / str(file))
        path.write_bytes(image_codec.encode_image(image, is_eight_bit))

    def save_example(result: Result) -> None:
        with suppress(UnreadableImageError):  # a deleted image must not fail the report
            clean = pipeline.load_image(images.fetch(images.names.index(result.image)))
            save_image(get_clean_image_path(result), clean.compute_model_input(clean.pixels))
            if pipeline.perturbs_source:
                saved = clean.read_saved_image(directory, result.file)
                save_image(_get_adversarial_input_path(run, result), saved.model_input)

    with ThreadPoolExecutor(count_cores()) as executor:
        list(executor.map(save_example, select_examples(run)))
    for stale_path in (
        set((run.directory / GALLERY).glob("[0-9]" * 6 + f"*{image_codec.get_suffix(is_eight_bit)}"))
        - written_paths
    ):
        stale_path.unlink()


def load_examples(run: Run) -> list[Example]:
    assert run.directory
    channel_count, height, width = run.summary["settings"]["geometry"]["shape"]
    shape, examples = (channel_count, height, width), []
    for result in select_examples(run):
        with suppress(UnreadableImageError):  # `verify` reports unreadable files
            clean, adversarial = (
                image_codec.read_image(run.directory, file, shape)
                for file in (get_clean_image_path(result), _get_adversarial_input_path(run, result))
            )
            gain = 0.5 / max(float(np.abs(adversarial - clean).max()), 1e-9)
            perturbation_url = encode_data_url(
                (adversarial - clean) * np.float32(gain) + np.float32(0.5), Image.Resampling.NEAREST
            )
            examples.append(
                Example(result, encode_data_url(clean), perturbation_url, encode_data_url(adversarial), gain)
            )
    return examples


def encode_data_url(
    image: Floats, resampling: Image.Resampling = Image.Resampling.BICUBIC, max_side: int = _MAX_SIDE
) -> str:
    pil_image = image_codec.to_pil_image(image)
    if (scale := max_side / max(pil_image.size)) < 1:
        width, height = (max(round(side * scale), 1) for side in pil_image.size)
        pil_image = pil_image.resize((width, height), resampling)
    return "data:image/png;base64," + base64.b64encode(image_codec.encode_png(pil_image)).decode()
