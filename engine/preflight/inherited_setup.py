"""The preflight of a second model, which defaults to the preprocessing and input size of an earlier run."""

from collections.abc import Callable
from dataclasses import replace

from fissure.engine.core.arrays import Shape
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.result import PreflightResult


def run_inheriting_preflight(
    run_preflight: Callable[[Setup], PreflightResult], flags: Setup, run_setup: Setup, run_shape: Shape
) -> PreflightResult:
    """Run the preflight with `run_setup` as the default for fields that `flags` and the model's config leave
    unset. The defaults apply only if the preflight accepts them.
    """
    preflight = run_preflight(flags)
    model, inherited_setup = preflight.model, flags
    if model.is_size_inferred:
        inherited_setup = replace(inherited_setup, size=run_shape[1:])
    if model.shape == run_shape and not (model.setup.resize or model.setup.crop_fraction):
        resize_setup = Setup(
            resize=run_setup.resize,
            crop_fraction=run_setup.crop_fraction,
            interpolation=model.setup.interpolation or run_setup.interpolation,
        )
        inherited_setup = inherited_setup.merge_defaults(resize_setup)
    is_configured = model.setup.preprocessing or model.has_integer_input or model.includes_preprocessing
    if not is_configured and run_setup.preprocessing and model.shape[0] == run_shape[0]:
        preprocessing_setup = Setup(
            preprocess=run_setup.preprocess,
            mean=run_setup.mean,
            std=run_setup.std,
            channels=model.setup.channels or run_setup.channels,
        )
        candidate_preflight = run_preflight(inherited_setup.merge_defaults(preprocessing_setup))
        if not (candidate_preflight.report.refusal or candidate_preflight.report.doubts):
            return candidate_preflight
    return preflight if inherited_setup == flags else run_preflight(inherited_setup)
