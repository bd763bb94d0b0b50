"""DIRECTORY: compare runs on a two-node loopback Ray cluster with single-process runs."""

import os
import sys
from pathlib import Path

os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_TOKEN": os.urandom(16).hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
}

import numpy as np
import onnx
import ray
from devices import get_attack_options
from PIL import Image
from ray.cluster_utils import Cluster
from run_fixture import RunFixture
from victims import build_sequential_model, get_outcomes

from fissure.engine import evaluate, verify


def check_file_transfer(fixture):
    """Actors receive the prior, the surrogate, external weights and image files (two corrupt)."""
    directory = fixture.directory / "inputs"
    (directory / "images").mkdir(parents=True)
    onnx.save(
        fixture.victim.build_graph(), directory / "m.onnx", save_as_external_data=True, location="weights"
    )
    for index, image in enumerate(fixture.images[:24]):
        Image.fromarray(image).save(directory / "images" / f"{index}.png")
    (directory / "images" / "3.png").write_bytes(b"\x89PNG")
    (directory / "images" / "4.png").write_bytes(b"")
    options = {"preprocess": "unit", "eps": ["2/255", "4/255"], "budget": 40}
    options |= get_attack_options("tremba-osp", fixture.victim, directory) | {
        "attack": ["tremba-osp", "square"]
    }
    os.chdir(directory)  # the actors have another working directory and cannot resolve these paths
    options |= {"prior": "prior.npz", "surrogates": "surrogate.onnx"}
    ray_run = evaluate("m.onnx", "images", ray=ADDRESS, **options)
    assert ray_run.results == evaluate("m.onnx", "images", **options).results
    assert ray_run.summary["errors"] == 2 and ray_run.summary["fooled_by"]["square"] > 0


def check_time_limit_checkpoints(fixture):
    options = {"out": fixture.directory / "paused", "limit": 4, "eps": "1/255", "budget": 20_000}
    paused_summary = fixture.run(ray=ADDRESS, time_limit=0.001, **options).summary
    assert paused_summary["unfinished"] and paused_summary["other_queries"]["abandoned"] > 0
    resumed_run = fixture.run(**options)
    assert resumed_run.summary["other_queries"]["abandoned"] == 0
    assert get_outcomes(resumed_run) == get_outcomes(fixture.run(**options | {"out": None}))


def check_grouped_attack(fixture):
    options = {"out": None, "attack": "energy", "parameters": {"hopeless": "batch"}, "limit": 250}
    assert fixture.run(ray=ADDRESS, **options).results == fixture.run(**options).results


def check_threat_models(fixture):
    for threat_model in ({"jpeg_quality": 95, "eps": "min"}, {"norm": "l2", "eps": 0.2}):
        options = {"out": None, "limit": 20, **threat_model}
        ray_run = fixture.run(ray=ADDRESS, **options)
        assert ray_run.summary["fooled"] and ray_run.results == fixture.run(**options).results


def check_coarse_search_with_embedding(fixture):
    """The model downscales 640×480 pixels, so each actor runs the coarse search."""
    victim, model = fixture.victim, fixture.directory / "large.onnx"
    steps = [
        ("AveragePool", [], {"kernel_shape": (60, 64), "strides": (60, 64)}),
        ("Mul", [np.float32(255)], {}),
        ("Round", [], {}),
        ("Flatten", [], {}),
        ("Gemm", [victim.weights / 256, victim.bias / 256], {}),
    ]
    onnx.save(build_sequential_model(steps, np.float32, ["N", 3, 480, 640], ["N", len(victim.bias)]), model)
    images = fixture.images[:2].repeat(60, axis=1).repeat(64, axis=2)
    options = {"preprocess": "unit", "eps": "16/255", "budget": 40, "batch_size": 2, "trust_setup": True}
    options |= {"task": "embedding", "threshold": 0.99, "pairs": [(1, 1, True)]}
    ray_run = evaluate(model, images, ray=ADDRESS, **options)
    assert ray_run.summary["fooled"] and ray_run.results == evaluate(model, images, **options).results


def check_larger_budget_with_baseline(fixture):
    options = {"limit": 20, "sample_seed": 0, "eps": "2/255"}
    baseline = fixture.run(out=None, budget=40, seed=1, **options)
    fixture.run(out=fixture.directory / "continued", budget=20, ray=ADDRESS, **options)
    options |= {"budget": 40, "baseline": baseline}
    ray_run = fixture.run(out=fixture.directory / "continued", ray=ADDRESS, **options)
    assert ray_run.summary["baseline"]["passed"] and ray_run.summary["other_queries"]["abandoned"] == 0
    assert get_outcomes(ray_run) == get_outcomes(fixture.run(out=None, **options))


def check_node_failure(fixture, cluster, node):
    completed_counts = []

    def kill_node(progress):
        if progress.done > 600 and not completed_counts:
            cluster.remove_node(node, allow_graceful=False)
            completed_counts.append(progress.done)

    options = {"budget": 4000, "eps": "2/255"}
    ray_run = fixture.run(ray=ADDRESS, progress=kill_node, **options)
    local_run = fixture.run(out=fixture.directory / "single", **options)
    assert completed_counts[0] < len(fixture.labels) and ray_run.summary["actors"] == 2
    assert (
        ray_run.results == local_run.results
        and fixture.read_adversarial_images() == fixture.read_adversarial_images(local_run.directory)
    )
    assert verify(ray_run).passed


cluster = Cluster()
try:
    node_resources = {"num_cpus": 1, "object_store_memory": 2**27}
    _, second_node = (
        cluster.add_node(include_dashboard=False, **node_resources),
        cluster.add_node(**node_resources),
    )
    ADDRESS = cluster.address
    fixture = RunFixture(Path(sys.argv[1]), 2000)
    check_file_transfer(fixture)
    ray.init(ADDRESS)
    check_time_limit_checkpoints(fixture)
    check_grouped_attack(fixture)
    check_threat_models(fixture)
    check_coarse_search_with_embedding(fixture)
    check_larger_budget_with_baseline(fixture)
    check_node_failure(fixture, cluster, second_node)
    print("all checked")
finally:
    ray.shutdown()
    cluster.shutdown()
