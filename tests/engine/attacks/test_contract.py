"""The contract that every registered attack must satisfy, on every device."""

import numpy as np
import pytest
from devices import VARIANTS, HostAccelerator, get_attack_options, use_device
from loss_baseline import MAX_QUERY_RATIO, measure_query_ratio
from PIL import Image
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import evaluate
from fissure.engine.attacks.finite_differences import FiniteDifferenceAttack
from fissure.engine.attacks.registry import ATTACKS
from fissure.engine.device.cpu import Device
from fissure.engine.scheduler.worker import Worker

pytestmark = pytest.mark.parametrize(("attack", "parameters"), VARIANTS, ids=str)


@pytest.fixture(params=["cpu", "host-accelerator", "cuda"])
def device(request):
    if request.param == "cuda":
        return request.getfixturevalue("cuda_device")
    return Device() if request.param == "cpu" else HostAccelerator()


@pytest.fixture
def run_attack(attack, parameters, device, tmp_path):
    def evaluate_victim(victim, images, labels, **options):
        options = (
            {"preprocess": "unit", "parameters": parameters}
            | get_attack_options(attack, victim, tmp_path, bool(options.get("target")))
            | options
        )
        with use_device(device):
            return evaluate(victim.save(tmp_path / "victim.onnx"), images, labels=labels, **options)

    return evaluate_victim


@pytest.mark.parametrize("target", [None, "random"])
@pytest.mark.parametrize(
    ("shape", "pixel_type"), [((3, 8, 10), "uint8"), ((1, 21, 4), "uint8"), ((3, 2, 30), "float")]
)
def test_successes_are_adversarial_and_every_row_is_counted(
    run_attack, ort_row_counts, tmp_path, shape, pixel_type, target
):
    victim = LinearVictim.create_random(shape)
    images, labels = victim.generate_images(24, spread=127)
    run = run_attack(
        victim,
        images,
        labels,
        eps="24/255",
        budget=150,
        target=target,
        pixels=pixel_type,
        out=tmp_path / "run",
    )

    assert count_reported_rows(run) == ort_row_counts.total
    assert run.summary["fooled"] >= 3
    for result, clean_image in zip(run.results, to_nchw_pixels(images), strict=True):
        assert result.queries == 150 if result.status == "held" else 1 <= result.queries <= 150
        if result.status == "fooled":
            path = run.directory / result.file
            saved_image = (
                np.load(path)
                if pixel_type == "float"
                else to_nchw_pixels(np.atleast_3d(Image.open(path))[None])[0]
            )
            assert np.abs(saved_image - clean_image).max() == pytest.approx(result.linf, abs=1e-6)
            assert result.linf <= 24 / 255 and saved_image.min() >= 0 and saved_image.max() <= 1
            assert result.label != victim(saved_image[None]).argmax() == result.prediction
            assert target is None or result.prediction == result.target


def test_queries_are_eight_bit_images_within_eps(attack, parameters, tmp_path):
    victim, queried_images = LinearVictim.create_random(), []
    victim.bias[0] += 50_000  # makes success impossible, so the attack exhausts `budget`
    images, labels = victim.generate_images(1, spread=127)

    def record_queries(batch):
        queried_images.extend(batch.copy())
        return victim(batch)

    options = get_attack_options(attack, victim, tmp_path)
    run = evaluate(
        record_queries, images, labels=labels, eps=2.9 / 255, budget=60, parameters=parameters, **options
    )
    assert len(queried_images) == count_reported_rows(run) and run.results[0].queries == 60
    queries = np.array(queried_images[-60:])
    np.testing.assert_array_equal(queries, np.rint(queries * 255) / np.float32(255))
    distances = np.abs(np.rint(queries * 255) - images.transpose(0, 3, 1, 2)).max(axis=(1, 2, 3))
    if issubclass(ATTACKS[attack], FiniteDifferenceAttack):
        # Iterates are in the eps-ball. A probe adds an unprojected offset with an RMS of one grey level.
        offsets = np.rint(queries * 255) - images.transpose(0, 3, 1, 2)
        excess_rms = np.sqrt(np.square((np.abs(offsets) - 2).clip(0)).mean(axis=(1, 2, 3)))
        assert excess_rms.max() <= 1 and np.median(distances) <= 4 and distances.max() <= 6
        assert np.count_nonzero(distances <= 2) >= 2
    elif attack == "rays" or attack.endswith("-label"):
        # Label-only attacks approach the decision boundary from outside the eps-ball.
        assert distances[:2].max() == 2
    else:
        assert distances.max() == 2
    assert len(np.unique(queries, axis=0)) > 10


def test_attack_needs_fewer_queries_than_random_signs(attack, parameters, tmp_path):
    assert measure_query_ratio(attack, parameters, tmp_path) < MAX_QUERY_RATIO


def test_attack_fails_below_known_minimal_eps_and_succeeds_well_above(run_attack):
    """The margin is a sum of pixels with weights of ±1, so the minimal eps is `radius` grey levels."""
    shape, radius = (1, 6, 6), 4
    signs = np.kron(np.random.default_rng(0).choice([-1, 1], (2, 2)), np.ones((3, 3))).ravel()
    weights = np.column_stack([signs, np.zeros(36)]).astype(np.float32)
    bias = np.array([-128 * signs.sum() + 36 * radius - 1, 0], np.float32)
    victim = LinearVictim(weights, bias, shape)
    images, labels = np.full((4, 6, 6, 1), 128, np.uint8), np.zeros(4, int)
    for index in range(4):  # make the 4 images distinct without changing the margin
        images[index, 0, :2, 0] = 128 + index, 128 - index

    assert run_attack(victim, images, labels, eps=f"{radius - 1}/255", budget=300).summary["fooled"] == 0
    assert run_attack(victim, images, labels, eps=f"{3 * radius}/255", budget=3000).summary["fooled"] == 4


def test_results_do_not_depend_on_batch_workers_order_or_device(run_attack, attack, parameters, tmp_path):
    if parameters.get("hopeless") == "batch":
        pytest.skip("with hopeless=batch, an image's result depends on its group")
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(20)
    options = {"eps": "5/255", "budget": 200}
    reference_run = evaluate(
        victim,
        images,
        labels=labels,
        parameters=parameters,
        **options,
        **get_attack_options(attack, victim, tmp_path),
    )
    expected_outcomes = get_outcomes(reference_run)
    assert len({row[2] for row in expected_outcomes}) > 3

    for batch_size, workers in ((1, 1), (3, 2), (64, 3)):
        assert (
            get_outcomes(
                run_attack(victim, images, labels, batch_size=batch_size, workers=workers, **options)
            )
            == expected_outcomes
        )
    permutation = np.random.default_rng(0).permutation(20)
    assert get_outcomes(run_attack(victim, images[permutation], labels[permutation], **options)) == [
        expected_outcomes[row] for row in permutation
    ]
    is_seed_dependent = (attack, parameters) not in [("signhunter", {}), ("rays", {})]
    assert (
        get_outcomes(run_attack(victim, images, labels, seed=1, **options)) != expected_outcomes
    ) == is_seed_dependent


def test_source_perturbation_through_a_lossless_resize_gives_equal_results(attack, parameters, tmp_path):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(4)
    options = {"labels": labels, "eps": "8/255", "budget": 40, "parameters": parameters}
    options |= {"size": victim.shape[1:], "interpolation": "nearest"}
    options |= get_attack_options(attack, victim, tmp_path)
    expected_run = evaluate(victim, images, **options)
    run = evaluate(victim, images.repeat(2, axis=1).repeat(2, axis=2), perturb="source", **options)
    assert get_outcomes(run) == get_outcomes(expected_run) and run.summary["fooled"]


def test_zero_eps_gives_clean_accuracy(run_attack):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(20)
    labels[:3] = (labels[:3] + 1) % 4
    summary = run_attack(victim, images, labels, eps=0).summary
    assert (summary["robust_accuracy"], summary["clean_accuracy"], summary["total_queries"]) == (
        0.85,
        0.85,
        0,
    )


def test_interrupted_search_resumes_from_checkpoint(
    run_attack, attack, parameters, ort_row_counts, tmp_path, monkeypatch
):
    if parameters.get("hopeless") == "batch":
        pytest.skip("an interrupted group restarts instead of resuming")
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(6)
    options = {"eps": "3/255", "budget": 150, "workers": 1}
    expected_outcomes = get_outcomes(run_attack(victim, images, labels, **options))
    ort_row_counts.unbound.clear()
    ort_row_counts.bound.clear()
    run_worker = Worker.run

    def run_until_row_limit(worker, context, _):
        def stop_at_row_limit():
            context.stopped = worker.counts.queries + worker.counts.padding >= 100

        run_worker(worker, context, stop_at_row_limit)

    monkeypatch.setattr(Worker, "run", run_until_row_limit)
    runs = []
    while not runs or runs[-1].summary["unfinished"]:
        assert len(runs) < 20, "the run makes no progress, so checkpoints are not being restored"
        runs.append(
            run_attack(victim, images, labels, out=tmp_path / "run", batch_size=2 + len(runs) % 2, **options)
        )
        assert count_reported_rows(runs[-1]) == ort_row_counts.total
    assert len(runs) > 1 and get_outcomes(runs[-1]) == expected_outcomes
    assert runs[-1].summary["other_queries"]["abandoned"] == 0
