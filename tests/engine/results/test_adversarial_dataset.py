import pickle

import numpy as np

from fissure.engine import evaluate


def test_adversarial_images_load_with_their_correct_labels(small_run):
    run = small_run.run(budget=20)
    dataset = pickle.loads(pickle.dumps(run.get_adversarial_dataset()))  # DataLoader workers pickle it
    images, labels = map(np.array, zip(*dataset, strict=True))
    successes = [result for result in run.results if result.status == "fooled"]
    assert labels.tolist() == [small_run.labels[int(result.image)] for result in successes]
    assert small_run.victim(images).argmax(axis=1).tolist() == [result.prediction for result in successes]

    reloaded_run = evaluate(
        small_run.model, run.directory / "adversarial", labels=run.directory / "adversarial-labels.csv",
        eps=0, preprocess="unit", label_offset=0, trust_setup=True,
    )  # fmt: skip
    assert [(result.label, result.status) for result in reloaded_run.results] == [
        (label, "misclassified") for label in labels
    ]
