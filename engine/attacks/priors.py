"""Loads the generator for an attack, and validates it against the AttackContext."""

from fissure.engine.attacks.context import AttackContext
from fissure.engine.core.errors import InputError
from fissure.engine.generator import SHIPPED_DATASET_BY_SHAPE, Generator


def load_matching_generator(task: AttackContext, kind: str) -> Generator:
    hint = f"Train one with `fissure prepare {kind}`, and pass it as --prior."
    if kind != "tremba" and not task.prior:
        raise InputError(f"The attack {kind} has no built-in generator, so it requires --prior. {hint}")
    generator = Generator.load(task.prior) if task.prior else Generator.load_shipped(task.shape)
    if generator is None:
        shapes = ", ".join(map(_format_shape, SHIPPED_DATASET_BY_SHAPE))
        raise InputError(
            f"Generators ship for {shapes} inputs, but the victim takes {_format_shape(task.shape)}. {hint}"
        )
    name = task.prior.name if task.prior else "The shipped generator"
    if generator.kind != kind:
        raise InputError(f"{name} is a prior for {generator.kind}, not for {kind}. {hint}")
    axis_count = 1 if kind == "advflow" else 3  # AdvFlow resizes the image, so only the channels must match
    if generator.shape[:axis_count] != task.shape[:axis_count]:
        raise InputError(
            f"{name} is for {_format_shape(generator.shape)} images, "
            f"but the victim takes {_format_shape(task.shape)}. {hint}"
        )
    if kind == "tremba":
        trained_targets = ", ".join(map(str, generator.targets[:10])) + ", ..." * (
            len(generator.targets) > 10
        )
        if generator.targets and not task.targeted:
            raise InputError(f"{name} is trained for target class {trained_targets}, so it needs --target.")
        if task.targeted and not generator.targets:
            raise InputError(f"{name} is untargeted, so it cannot be used with --target. {hint}")
        if missing_targets := sorted(set(task.targets or ()) - set(generator.targets)):
            raise InputError(
                f"{name} is trained for target class {trained_targets}, not {missing_targets[0]}. {hint}"
            )
    return generator


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
