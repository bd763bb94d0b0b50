"""Test doubles for a GPU, and jobs that make every registered attack launch all of its kernels."""

from unittest import mock

import numpy as np
from victims import LinearVictim, get_outcomes, write_identity_flow, write_linear_generator

from fissure.engine import evaluate
from fissure.engine.attacks import coarse_search
from fissure.engine.attacks.generators import PerImage
from fissure.engine.attacks.registry import ATTACKS, L2_ATTACKS
from fissure.engine.device.cpu import Accelerator, Device
from fissure.engine.kernels.rows import copy_rows, swap_rows

VARIANTS = [(name, {}) for name in ATTACKS]
VARIANTS += [("energy", {"hopeless": "batch"}), ("rays", {"textures": True})]


class HostAccelerator(Accelerator):
    """CPU memory with GPU scheduling: fixed batch sizes, deferred polling and background threads."""

    name = "host-accelerator"

    def read(self, array, row_indices=None):
        return super().read(array, row_indices).copy()

    def get_max_steps_per_poll(self, step_seconds):
        return 3


def use_device(device):
    return mock.patch("fissure.engine.victim.opening.choose_device", return_value=(device, []))


def scale_down_coarse_search(coarse_side):
    """Patch the size thresholds so that small inputs use the coarse search."""
    return mock.patch.multiple(coarse_search, COARSE_SIDE=coarse_side, MIN_PIXEL_COUNT=0)


def get_attack_options(attack, victim, directory, targeted=False):
    """Return the `evaluate` options for `attack`, with any prior or surrogate that it needs for `victim`."""
    options = {"attack": attack}
    if attack.startswith("tremba"):
        options["prior"] = write_linear_generator(
            directory / "prior.npz", victim.shape, range(len(victim.bias) if targeted else 0)
        )
    if attack == "advflow":
        options["prior"] = write_identity_flow(directory / "prior.npz", victim.shape)
    if (ATTACKS | L2_ATTACKS)[attack].takes_surrogates:
        noise = 0.8 if attack == "gfcs" else 6  # GFCS searches only along the surrogate's gradients
        options["surrogates"] = [victim.save_surrogate(directory / "surrogate.onnx", noise=noise)]
    return options


def run_small_jobs(directory, attacks=ATTACKS):
    """Return the targeted and untargeted results of each of `attacks` on a 3x5x6 LinearVictim."""
    victim = LinearVictim.create_random((3, 5, 6))
    model, (images, labels) = victim.save(directory / "victim.onnx"), victim.generate_images(4, spread=8)
    results = []
    for attack, parameters in (variant for variant in VARIANTS if variant[0] in attacks):
        if issubclass(ATTACKS[attack], PerImage) and attack != "bandits":  # PerImage attacks share one kernel
            continue
        if attack == "thompson":
            parameters = {"patience": 2}  # so that thompson switches to mosaic within `budget`
        for target, pixel_type in ((None, "uint8"), ("random", "float")):
            run = evaluate(
                model, images, labels=labels, preprocess="unit", eps="3/255", budget=24, batch_size=3,
                target=target, pixels=pixel_type, parameters=parameters,
                **get_attack_options(attack, victim, directory, target is not None),
            )  # fmt: skip
            results.append(get_outcomes(run))
    if attacks is ATTACKS:  # the other L2 attacks add no kernel, and the simulator's barriers are slow
        options = {"preprocess": "unit", "norm": "l2", "eps": 0.03, "parameters": {"opening": 1}}
        results.append(get_outcomes(evaluate(model, images[1:2], attack="mosaic-label", budget=6, **options)))
        with scale_down_coarse_search(3):
            results.append(get_outcomes(evaluate(model, images[1:2], attack="mosaic", budget=9, **options)))
    top_k_run = evaluate(
        model, images, preprocess="unit", eps="3/255", budget=24, target="random", feedback="top3"
    )
    min_eps_run = evaluate(model, images, preprocess="unit", eps="min", max_eps="6/255", budget=16)
    task_runs = [
        evaluate(model, images, preprocess="unit", eps="3/255", budget=24, trust_setup=True, **options)
        for options in (
            {"task": "multilabel"},
            {"task": "multilabel", "target": "0,2"},
            {"task": "embedding", "threshold": 0.8},
        )
    ]
    return [*results, *map(get_outcomes, (top_k_run, min_eps_run, *task_runs))]


def create_checked_device_class(base_class):
    """A subclass of a CUDA device that repeats every launch on the CPU and compares all the arrays."""

    class CheckedDevice(base_class):
        launched = set()  # noqa: RUF012

        def bind(self, kernel, *arguments):
            launch = super().bind(kernel, *arguments)

            def launch_and_compare(slot_count):
                expected = self._copy_arguments_to_host(arguments, {})
                Device().bind(kernel, *expected)(slot_count)
                launch(slot_count)
                assert_arrays_match(self._copy_arguments_to_host(arguments, {}), expected, kernel.__name__)
                self.launched.add(kernel)

            return launch_and_compare

        def write_rows(self, array, row_indices, values):
            expected = self.read(array)
            Device().write_rows(expected, row_indices, values)
            super().write_rows(array, row_indices, values)
            assert_arrays_match(self.read(array), expected, "write_rows")
            assert_arrays_match(self.read(array, row_indices), expected[row_indices], "read")
            self.launched.add(copy_rows)

        def swap_rows(self, arrays, row_indices, other_row_indices):
            expected = tuple(map(self.read, arrays))
            Device().swap_rows(expected, row_indices, other_row_indices)
            super().swap_rows(arrays, row_indices, other_row_indices)
            assert_arrays_match(tuple(map(self.read, arrays)), expected, "swap_rows")
            self.launched.add(swap_rows)

        def _copy_arguments_to_host(self, value, copies):
            """Copy `value` to the host. `copies` preserves aliasing between device arrays."""
            if isinstance(value, tuple):
                fields = [self._copy_arguments_to_host(field, copies) for field in value]
                return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
            if not hasattr(value, "copy_to_host"):
                return value
            return copies.setdefault(self.get_address(value), self.read(value).copy())

    return CheckedDevice


def assert_arrays_match(actual, expected, name):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_arrays_match(*pair, name)
    elif isinstance(expected, np.ndarray) and expected.dtype.names:
        for field in expected.dtype.names:
            assert_arrays_match(actual[field], expected[field], f"{name}: {field}")
    elif np.asarray(expected).dtype.kind == "f":
        # A GPU fuses multiplications and additions, and rounds exp and log differently.
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=name)
