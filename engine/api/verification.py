"""`fissure verify`: check a run's saved successes again, or measure their transfer to another model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fissure.engine.api.verification_checks import (
    Mismatch,
    Verification,
    check_clean_predictions,
    check_fingerprints,
    check_successes,
)
from fissure.engine.api.verification_inputs import CleanImages, ModelUnderTest
from fissure.engine.core.errors import InputError
from fissure.engine.data.images import ImageSource
from fissure.engine.model_setup import Setup
from fissure.engine.results.eps_series import combine_runs
from fissure.engine.results.run import SUMMARY_FILE, Run, load_run
from fissure.engine.victim.opening import ModelSource
from fissure.engine.victim.remote.config import ClientConfig


def verify(
    run: Run | str | Path,
    model: ModelSource | None = None,
    data: ImageSource | None = None,
    *,
    device: str = "auto",
    max_rate: float | None = None,
    trust_setup: bool = False,
    **setup: Any,
) -> Verification:
    """Reload each saved success, and check its distance from the clean image and the model's prediction.

    The run's own model must also reproduce the other images' clean predictions and the run's fingerprints.

    `model` and `data` default to the run's own. With another model, which `setup` may describe, a different
    prediction is not a mismatch, and the transfer rate is `fooled` / `eligible`.
    For a run on a callable or a server, any callable or URL is treated as the run's model.
    """
    run = load_run(run)
    if run.directory is None:
        raise InputError("This run saved no images. Call `evaluate` with `out` set to a directory.")
    clean_images = CleanImages(run, data)
    tested_model = ModelUnderTest(
        run,
        clean_images,
        model,
        Setup.from_values(setup),
        device,
        trust_setup,
        ClientConfig.from_flags(model, max_rate=max_rate),
    )
    verification = Verification(
        other_model=None if tested_model.is_run_model else tested_model.preflight.model.name
    )
    with ThreadPoolExecutor(tested_model.preflight.model.thread_count) as executor:
        for eps_run in run.parts or [run]:
            check_successes(
                eps_run,
                f"{eps_run.directory.name}/" if run.parts and eps_run.directory else "",
                clean_images,
                tested_model,
                executor,
                verification,
            )
        if tested_model.is_run_model:
            check_clean_predictions(run, clean_images, tested_model, executor, verification)
    if not (tested_model.is_run_model or verification.checked):
        raise InputError("The run has no saved success, so transfer to --model cannot be measured.")
    if run.summary["settings"]["model_sha256"] is None and tested_model.is_run_model:
        check_fingerprints(run, tested_model, verification)
    if run.parts and run.summary != combine_runs(list(run.parts), None).summary:
        verification.mismatches.append(
            Mismatch(SUMMARY_FILE, "its metrics differ from those of its per-eps runs")
        )
    return verification
