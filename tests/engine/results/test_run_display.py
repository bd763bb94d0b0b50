"""Tests of the repr, `_repr_html_` and `load_adversarial_images` of `Run`."""

import pickle

import numpy as np
import pytest

from fissure.engine import load_run
from fissure.engine.results import image_spool


@pytest.mark.parametrize(
    "options", [{}, {"pixels": "float"}, {"perturb": "source"}, {"eps": ["2/255", "3/255"]}]
)
def test_adversarial_arrays_are_equal_with_and_without_directory(small_run, monkeypatch, options):
    monkeypatch.setattr(image_spool, "MAX_IN_MEMORY_BYTES", 1000)
    run = small_run.run(out=None, **options)
    images = run.load_adversarial_images()
    successes = [result for result in run.results if result.status == "fooled"]
    assert list(images) == [result.image for result in successes] != []
    predictions = small_run.victim(np.stack(list(images.values()))).argmax(axis=1)
    assert predictions.tolist() == [result.prediction for result in successes]
    for restored_run in (load_run(small_run.run(**options).directory), pickle.loads(pickle.dumps(run))):
        np.testing.assert_equal(restored_run.load_adversarial_images(), images)


def test_repr_is_short_and_html_escapes_class_names(small_run):
    run = small_run.run(out=None, class_names=[f"<i>{index}" for index in range(4)])
    assert len(
        repr(run)
    ) < 160 and f"eps: 3/255, budget: 100, images: 30, fooled: {run.summary['fooled']}" in repr(run)
    html_repr = run._repr_html_()
    assert f"at most {run.summary['robust_accuracy']:.1%}" in html_repr
    assert html_repr.count("<img") == 6 and "&lt;i&gt;" in html_repr and "<i>" not in html_repr
