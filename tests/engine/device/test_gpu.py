"""Tests that need an NVIDIA GPU. test_contract.py also has CUDA cases."""

from unittest import mock

import numpy as np
from devices import create_checked_device_class, run_small_jobs, use_device
from victims import LinearVictim

from fissure.engine import evaluate
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.api.doctor import diagnose_installation
from fissure.engine.device.cpu import Device
from fissure.engine.device.network import BoundNetwork, Buffer, Network
from fissure.engine.kernels.registry import PIXEL_KERNELS, SLOT_KERNELS


def test_every_kernel_matches_the_cpu(cuda_device, tmp_path):
    with use_device(device := create_checked_device_class(type(cuda_device))()):
        run_small_jobs(tmp_path)
    assert device.launched == {*SLOT_KERNELS, *PIXEL_KERNELS}


def test_kernels_and_inference_execute_in_stream_order(cuda_device):
    """Enqueue copy and inference steps without synchronisation. Each must see the previous output."""
    from fissure.engine.kernels.rows import copy_rows

    victim, round_count, row_count = LinearVictim.create_random((3, 64, 64)), 40, 16
    inputs = np.random.default_rng(0).integers(120, 137, (round_count * row_count, 3 * 64 * 64)) / np.float32(
        255
    )
    device_inputs, score_history = (
        cuda_device.upload(inputs.astype(np.float32)),
        cuda_device.zeros((round_count * row_count, 4), np.float32),
    )
    images, scores = (
        cuda_device.zeros((row_count, inputs.shape[1]), np.float32),
        cuda_device.zeros((row_count, 4), np.float32),
    )
    network = Network(victim.build_graph().SerializeToString(), cuda_device)
    bound_network = BoundNetwork(
        network, {"t0": Buffer(images, (-1, *victim.shape))}, {"t7": Buffer.from_array(scores)}
    )
    bound_network(row_count)

    steps = []
    for first_row in range(0, round_count * row_count, row_count):
        row_pairs = np.column_stack([np.arange(row_count), first_row + np.arange(row_count)]).astype(np.int32)
        steps += [
            cuda_device.bind(copy_rows, images, device_inputs, cuda_device.upload(row_pairs)),
            bound_network,
        ]
        steps += [cuda_device.bind(copy_rows, score_history, scores, cuda_device.upload(row_pairs[:, ::-1]))]
    for step in steps:
        step(row_count)
    np.testing.assert_array_equal(cuda_device.read(score_history), victim(inputs))


def test_convolutional_model_metrics_match_cpu(cuda_device):
    with use_device(Device()):
        cpu_summary = evaluate(MODEL, DIGITS, eps="48/255", budget=500).summary
    with use_device(cuda_device):
        gpu_summary = evaluate(MODEL, DIGITS, eps="48/255", budget=500).summary
    assert (gpu_summary["device"], gpu_summary["clean_correct"]) == ("cuda", cpu_summary["clean_correct"])
    assert abs(gpu_summary["fooled"] - cpu_summary["fooled"]) <= 15 < cpu_summary["fooled"]


def test_doctor_reports_no_problems_on_gpu(gpu):
    with mock.patch(
        "fissure.engine.api.doctor.find_onnxruntime_wheels", return_value={}
    ):  # excludes the wheel check, so that only the device is tested
        assert diagnose_installation("cuda").problems == []
