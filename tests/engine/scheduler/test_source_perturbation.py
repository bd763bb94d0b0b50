"""Tests of the `--perturb source` and `--jpeg-quality` options."""

import io
import json

import numpy as np
import onnxruntime as ort
import pytest
from devices import HostAccelerator, use_device
from mock_server import MockServer
from PIL import Image, ImageOps
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, compare, evaluate, verify
from fissure.engine.data.images import open_images
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.threat.pipeline import InputPipeline

VICTIM = LinearVictim.create_random()
SIZES = [(10, 8), (40, 32), (53, 31), (7, 5), (200, 90), (33, 64)]
OPTIONS = {"preprocess": "unit", "resize": "stretch", "eps": "6/255", "budget": 60, "trust_setup": True}
EXIF_ORIENTATION, ROTATE_90 = 0x0112, 6


@pytest.fixture
def model(tmp_path):
    return VICTIM.save(tmp_path / "model.onnx")


@pytest.fixture
def image_directory(tmp_path):
    """Return a directory of JPEG files of mixed sizes. Odd-indexed files have an EXIF rotation."""
    (directory := tmp_path / "photos").mkdir()
    for index, levels in enumerate(VICTIM.generate_images(12, spread=40)[0]):
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = ROTATE_90 if index % 2 else 1
        Image.fromarray(levels).resize(SIZES[index // 2]).save(directory / f"{index}.jpg", exif=exif)
    return directory


def classify_upload(model, image, jpeg_quality):
    """Return the class of `image` after optional JPEG compression and resizing, without using fissure."""
    if jpeg_quality:
        image.save(file := io.BytesIO(), "JPEG", quality=jpeg_quality)
        image = Image.open(file)
    batch = to_nchw_pixels(np.asarray(image.resize((10, 8), Image.Resampling.BILINEAR))[None])
    return ort.InferenceSession(model).run(None, {"t0": batch})[0].argmax()


@pytest.mark.parametrize("jpeg_quality", [None, 60])
def test_saved_files_fool_an_independent_pipeline(model, image_directory, tmp_path, jpeg_quality):
    run = evaluate(
        model, image_directory, out=tmp_path / "run", perturb="source", jpeg_quality=jpeg_quality, **OPTIONS
    )
    assert run.summary["fooled"] >= 4 and run.summary["perturb"] == "source"
    for result in run.results:
        clean_image = ImageOps.exif_transpose(Image.open(image_directory / result.image))
        assert classify_upload(model, clean_image, jpeg_quality) == result.clean_prediction
        if result.file:
            saved_image = Image.open(run.directory / result.file)
            assert (saved_image.format, saved_image.size) == ("PNG", clean_image.size)
            assert (
                np.abs(np.array(saved_image, int) - np.array(clean_image)).max()
                == round(result.linf * 255)
                <= 6
            )
            assert classify_upload(model, saved_image, jpeg_quality) == result.prediction != result.label
    assert verify(run).passed
    report_html = (run.directory / "report.html").read_text()
    assert report_html.count("The adversarial image") == min(run.summary["fooled"], 8)
    assert ("before JPEG compression at quality 60" if jpeg_quality else "before resizing") in report_html


@pytest.mark.parametrize("scale", [1, 4])
def test_lossless_pipeline_gives_the_results_of_perturb_input(model, scale):
    images, labels = VICTIM.generate_images(12)
    options = OPTIONS | {"labels": labels, "eps": "2/255", "budget": 100, "interpolation": "nearest"}
    expected_run = evaluate(model, images, **options)
    assert expected_run.summary["fooled"] and expected_run.summary["label_check"]["images"]
    upscaled_images = images.repeat(scale, axis=1).repeat(scale, axis=2)
    for data in (upscaled_images, upscaled_images / np.float32(255)):
        run = evaluate(model, data, perturb="source", **options)
        assert get_outcomes(run) == get_outcomes(expected_run)
        assert run.summary["label_check"] == expected_run.summary["label_check"]


@pytest.mark.parametrize("crop_fraction", [1, 0.7, 1.3])
@pytest.mark.parametrize("size", [(97, 64), (50, 131)])
def test_upsampled_perturbation_is_aligned_with_the_crop(size, crop_fraction):
    rng, resize_config = np.random.default_rng(0), ResizeConfig((3, 8, 10), "crop", crop_fraction, "nearest")
    images = open_images(rng.integers(20, 236, (1, size[1], size[0], 3), np.uint8))
    clean_image = InputPipeline(resize_config, True, True).load_image(images.fetch(0))
    candidate = clean_image.pixels + rng.choice(np.float32([-8, 8]) / 255, clean_image.pixels.shape) * (
        clean_image.pixels > 0
    )
    np.testing.assert_allclose(clean_image.compute_model_input(candidate), candidate, atol=1e-6)


def test_perturbed_source_pixels_are_clipped():
    levels = np.uint8([[0, 255], [3, 250]]).reshape(1, 2, 2, 1)
    clean_image = InputPipeline(ResizeConfig((1, 1, 1)), True, True).load_image(open_images(levels).fetch(0))
    for offset, expected_levels in ((8, [8, 255, 11, 255]), (-8, [0, 247, 0, 242])):
        content, saved_image = clean_image.encode_candidate(clean_image.pixels + np.float32(offset / 255))
        assert np.ravel(Image.open(io.BytesIO(content))).tolist() == expected_levels
        assert saved_image.distance == 8 / 255


def test_results_are_equal_on_an_accelerator_and_a_server(model, image_directory):
    options = OPTIONS | {"jpeg_quality": 80}
    expected_outcomes = get_outcomes(evaluate(model, image_directory, **options))
    with use_device(HostAccelerator()):
        assert get_outcomes(evaluate(model, image_directory, batch_size=5, **options)) == expected_outcomes
    with MockServer(VICTIM) as server:
        run = evaluate(server.url, image_directory, workers=3, **options)
    assert get_outcomes(run) == expected_outcomes and count_reported_rows(run) == server.row_count


def test_interrupted_run_resumes(small_run):
    options = {"jpeg_quality": 90, "budget": 300, "eps": "1/255"}
    assert small_run.run(time_limit=0.001, **options).summary["unfinished"]
    small_run.assert_resumes(**options)
    with pytest.raises(InputError, match="jpeg_quality was 90 and is now 75"):
        small_run.run(**options | {"jpeg_quality": 75})


def test_verify_measures_the_distance_on_source_pixels(model, image_directory, tmp_path):
    run = evaluate(model, image_directory, out=tmp_path / "run", perturb="source", **OPTIONS)
    result = next(result for result in run.results if result.file)
    levels = np.array(Image.open(run.directory / result.file))
    levels[0, 0, 0] ^= 32
    Image.fromarray(levels).save(run.directory / result.file)
    ((file, problem),) = verify(run).mismatches
    assert file == result.file and "eps is 6/255" in problem


def test_command_line_records_the_flags(fissure, small_run):
    fissure(*small_run.command, "--jpeg-quality", "90", "--trust-setup")
    summary = json.loads((small_run.output_directory / "summary.json").read_text())
    assert "--perturb source --jpeg-quality 90" in summary["command"]
    other_run = small_run.run(out=None, eps="8/255")
    with pytest.raises(InputError, match="has --perturb source, but"):
        compare(small_run.output_directory, other_run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturb": "file"}, "Choose input or source"),
        ({"perturb": "input", "jpeg_quality": 90}, "cannot have --perturb input"),
        ({"perturb": "source", "pixels": "float"}, "do not support --pixels float"),
        ({"jpeg_quality": 0}, "--jpeg-quality"),
    ],
)
def test_unsupported_options_raise_input_error(small_run, options, message):
    with pytest.raises(InputError, match=message):
        small_run.run(**options)
