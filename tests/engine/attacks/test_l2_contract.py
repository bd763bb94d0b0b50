"""The contract that every attack for `--norm l2` must satisfy."""

import numpy as np
import pytest
from devices import HostAccelerator, get_attack_options, use_device
from mock_server import MockServer
from PIL import Image
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import evaluate
from fissure.engine.attacks.registry import L2_ATTACKS
from fissure.engine.scheduler.worker import Worker

pytestmark = pytest.mark.parametrize("attack", ["auto", *L2_ATTACKS])


@pytest.fixture
def run_attack(attack, tmp_path):
    def evaluate_victim(victim, images, labels, model=None, **options):
        if attack != "auto":
            options |= get_attack_options(attack, victim, tmp_path, bool(options.get("target")))
        return evaluate(model or victim, images, labels=labels, norm="l2", preprocess="unit", **options)

    return evaluate_victim


@pytest.mark.parametrize(
    ("shape", "pixel_type", "target"), [((1, 21, 4), "uint8", "random"), ((3, 2, 30), "float", None)]
)
def test_successes_are_adversarial_and_every_row_is_counted(
    run_attack, ort_row_counts, tmp_path, shape, pixel_type, target
):
    victim = LinearVictim.create_random(shape)
    images, labels = victim.generate_images(12, spread=127)
    options = {"eps": 1, "budget": 60, "target": target, "pixels": pixel_type, "out": tmp_path / "run"}
    run = run_attack(victim, images, labels, victim.save(tmp_path / "victim.onnx"), **options)

    assert count_reported_rows(run) == ort_row_counts.total and run.summary["fooled"]
    for result, clean_image in zip(run.results, to_nchw_pixels(images), strict=True):
        assert result.queries == 60 if result.status == "held" else 1 <= result.queries <= 60
        if result.file:
            path = run.directory / result.file
            saved_image = np.load(path) if pixel_type == "float" else np.asarray(Image.open(path))[None] / 255
            assert np.linalg.norm(saved_image - clean_image) == pytest.approx(result.distance, 1e-5)
            assert result.distance <= 1 and saved_image.min() >= 0 and saved_image.max() <= 1
            assert result.label != victim(saved_image[None]).argmax() == result.prediction
            assert target is None or result.prediction == result.target


@pytest.mark.parametrize("shape", [(3, 8, 10), (3, 65, 70)])
def test_queries_are_eight_bit_images_within_eps(run_attack, attack, shape):
    victim, queried_images = LinearVictim.create_random(shape), []
    victim.bias[0] += 5_000_000  # makes success impossible, so the attack exhausts `budget`
    images, labels = victim.generate_images(1, spread=127)

    def record_queries(batch):
        queried_images.extend(batch.copy())
        return victim(batch)

    run = run_attack(victim, images, labels, record_queries, eps=0.3, budget=40, trust_setup=True)
    assert len(queried_images) == count_reported_rows(run) and run.results[0].queries == 40
    queries = np.array(queried_images[-40:])
    np.testing.assert_array_equal(queries, np.rint(queries * 255) / np.float32(255))
    distances = np.linalg.norm((queries - to_nchw_pixels(images)).reshape(40, -1).astype(float), axis=1)
    # A label-only attack approaches the decision boundary from outside the eps-ball.
    assert 0.29 < distances[: 7 if attack == "mosaic-label" else None].max() <= 0.3
    assert len(np.unique(queries, axis=0)) > 10


def test_attack_fails_below_known_minimal_eps_and_succeeds_above(run_attack):
    """The weights are ±1 on 64 pixels and the margin is 510 grey levels, so the minimal eps is 1/4."""
    signs = np.kron(np.random.default_rng(0).choice([-1, 1], (4, 4)), np.ones((2, 2))).ravel()
    weights = np.column_stack([signs, np.zeros(64)]).astype(np.float32)
    victim = LinearVictim(weights, np.float32([-128 * signs.sum() + 510, 0]), (1, 8, 8))
    images, labels = np.full((2, 8, 8, 1), 128, np.uint8), np.zeros(2, int)
    images[1, 0, :2, 0] = 129, 127  # makes the images distinct without changing the margin

    assert run_attack(victim, images, labels, eps=0.249, budget=60).summary["fooled"] == 0
    # A random direction reaches two thirds of the optimal loss decrease about once in 10^9 queries.
    assert run_attack(victim, images, labels, eps=0.375, budget=3000).summary["fooled"] == 2


def test_results_do_not_depend_on_batch_device_server_or_interruption(run_attack, tmp_path, monkeypatch):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(8, spread=60)
    options = {"eps": 0.15, "budget": 64}
    expected_outcomes = get_outcomes(run_attack(victim, images, labels, batch_size=1, **options))
    assert {outcome[1] for outcome in expected_outcomes} == {"fooled", "held"}
    with MockServer(victim, (-1, *victim.shape)) as server:
        run = run_attack(victim, images[::-1], labels[::-1], server.url, workers=1, **options)
    assert get_outcomes(run)[::-1] == expected_outcomes and count_reported_rows(run) == server.row_count

    run_worker, model, runs = Worker.run, victim.save(tmp_path / "victim.onnx"), []

    def run_until_row_limit(worker, context, _):
        def stop_at_row_limit():
            context.stopped = worker.counts.queries + worker.counts.padding >= 70

        run_worker(worker, context, stop_at_row_limit)

    monkeypatch.setattr(Worker, "run", run_until_row_limit)
    while not runs or runs[-1].summary["unfinished"]:
        assert len(runs) < 20, "the run makes no progress, so checkpoints are not being restored"
        with use_device(HostAccelerator()):
            batch_size, output_directory = 3 + len(runs) % 2, tmp_path / "run"
            runs.append(
                run_attack(
                    victim, images, labels, model, out=output_directory, batch_size=batch_size, **options
                )
            )
    assert len(runs) > 1 and get_outcomes(runs[-1]) == expected_outcomes
    assert runs[-1].summary["other_queries"]["abandoned"] == 0
