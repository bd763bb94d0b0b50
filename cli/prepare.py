"""`fissure prepare`: train priors, and the classifiers that serve as their surrogates."""

import re
from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fissure.cli import options
from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.core.parsing import parse_eps, parse_size

if TYPE_CHECKING:
    from fissure.engine.generator import Generator
    from fissure.exporters.training.augmentation import Augmentation
    from fissure.exporters.training.dataset import TrainingData
    from fissure.exporters.training.loop import Schedule

app = typer.Typer(no_args_is_help=True, help="Train an attack prior or a classifier. Requires torch.")

_SURROGATE_HELP = "timm:NAME, package.module:factory or file.py:factory. Append =FILE to load weights."

Data = Annotated[Path, Argument(metavar="DATA", help=options.DATA_HELP)]
Out = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
Eps = Annotated[str, Option(metavar="E", help="The L∞ radius, as a fraction or a decimal.")]
Limit = Annotated[int | None, Option(metavar="N", help="Use a seeded sample of N images.")]
BatchSize = Annotated[int, Option(metavar="N", help="Number of images per training step.")]
Bf16 = Annotated[bool, Option("--bf16", help="Use bfloat16. Faster only with hardware support.")]
Crop = Annotated[int | None, Option(metavar="PX", help="Train on random PX×PX crops.")]
Seed = Annotated[int, Option(metavar="N", help="The random seed.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="The torch device. auto prefers CUDA.")]
GeneratorSize = Annotated[str | None, Option(metavar="H,W", help="The victim's input size.")]
Grey = Annotated[
    bool | None, Option("--grey/--colour", help="Whether the victim's input has 1 channel or 3.")
]

_TRAINING_FLAGS: dict[str, tuple[Any, object]] = {
    "epochs": (
        Annotated[int, Option(metavar="N", help="Number of epochs. 0 leaves the network untrained.")],
        20,
    ),
    "batch_size": (BatchSize, 64),
    "learning_rate": (Annotated[float, Option(metavar="R", help="The peak learning rate.")], 0.003),
    "optimiser": (
        Annotated[
            str,
            Option(metavar="adam|sgd", help="Adam with cosine decay, or Nesterov SGD with step decay."),
        ],
        "adam",
    ),
    "max_gradient_norm": (
        Annotated[float | None, Option(metavar="N", help="Clip the gradient's L2 norm to this value.")],
        None,
    ),
    "bf16": (Bf16, False),
    "flip": (Annotated[bool, Option("--flip", help="Apply random horizontal flips.")], False),
    "shift": (Annotated[int, Option(metavar="PX", help="Translate each image by up to PX pixels.")], 0),
    "crop": (Crop, None),
    "zoom": (
        Annotated[bool, Option("--zoom", help="Apply random resized crops with a random aspect ratio.")],
        False,
    ),
    "brightness": (
        Annotated[
            float, Option(metavar="F", help="Scale each image's brightness by a factor from 1-F to 1+F.")
        ],
        0.0,
    ),
    "seed": (Seed, 0),
    "device": (Device, "auto"),
}
"""The annotation and default of each training flag, in `--help` order."""
_OPT_IN_FLAGS = ("max_gradient_norm", "flip", "shift", "crop", "zoom", "brightness")


def _add_training_flags[Command: Callable[..., None]](
    *opt_in_flags: str, **defaults: object
) -> Callable[[Command], Command]:
    """Expand a command's `**training` into the common training flags and `opt_in_flags`.

    `defaults` overrides the defaults in `_TRAINING_FLAGS`.
    """
    flags = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=defaults.get(name, default), annotation=annotation)
        for name, (annotation, default) in _TRAINING_FLAGS.items()
        if name in opt_in_flags or name not in _OPT_IN_FLAGS
    ]

    def extend_signature(command: Command) -> Command:
        original_signature = signature(command)
        *parameters, _ = original_signature.parameters.values()
        command.__signature__ = original_signature.replace(parameters=[*parameters, *flags])  # type: ignore[attr-defined]
        return command

    return extend_signature


@app.command()
def basis(
    data: Data,
    surrogate: Annotated[str, Option(metavar="SOURCE", help=_SURROGATE_HELP)],
    out: Out,
    patch: Annotated[int, Option(metavar="PX", help="The patch side length in pixels.")] = 5,
    eps: Eps = "8/255",
    steps: Annotated[int, Option(metavar="N", help="Frank-Wolfe steps for each image.")] = 20,
    labels: options.Labels = None,
    label_offset: options.LabelOffset = None,
    label_reading: options.LabelReading = None,
    limit: Limit = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    batch_size: BatchSize = 64,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Learn Energy Attack's patch basis from white-box attacks on a surrogate."""
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.basis import prepare_basis

        prior = prepare_basis(
            surrogate,
            _build_training_data(flags),
            out,
            setup=options.build_setup(**flags),
            patch=patch,
            eps=parse_eps(eps),
            steps=steps,
            batch_size=batch_size,
            seed=seed,
            device=device,
        )
    print(
        f"Wrote {out}: {len(prior.energies)} components, "
        f"the first with {prior.energies[0]:.0%} of the energy. "
        f"The surrogate misclassified {prior.provenance['misclassified']} of {prior.provenance['images']} "
        "attacked images."
    )


@app.command()
def textures(
    data: Data,
    surrogate: Annotated[list[str], Option(metavar="SOURCE", help=f"{_SURROGATE_HELP} Repeatable.")],
    out: Out,
    count: Annotated[int, Option(metavar="N", help="Number of textures to write.")] = 32,
    drafts: Annotated[int, Option(metavar="N", help="Number of candidate textures to train.")] = 128,
    steps: Annotated[int, Option(metavar="N", help="Training steps per candidate texture.")] = 60,
    judged: Annotated[int, Option(metavar="N", help="Number of images used to rank the candidates.")] = 32,
    start: Annotated[
        Path | None, Option(metavar="FILE", help="A textures file with the initial population.")
    ] = None,
    eps: Eps = "8/255",
    crop: Crop = None,
    limit: Limit = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    batch_size: BatchSize = 4,
    bf16: Bf16 = False,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train the textures that initialise mosaic and rays. Rerun the command to resume."""
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.textures import Breeding, prepare_textures

        search_config = Breeding(count, drafts, steps, batch_size, judged, parse_eps(eps), crop, bf16, seed)
        setup = options.build_setup(**flags)
        prior = prepare_textures(
            surrogate,
            _build_training_data(flags),
            out,
            search_config,
            start=start,
            setup=setup,
            device=device,
        )
    print(f"Wrote {out}: {len(prior.tiles)} textures. Give it to `fissure attack` as --prior.")


@app.command()
@_add_training_flags(*_OPT_IN_FLAGS, batch_size=32)
def tremba(
    data: Data,
    surrogate: Annotated[list[str], Option(metavar="SOURCE", help=f"{_SURROGATE_HELP} Repeatable.")],
    out: Out,
    eps: Eps = "8/255",
    target: Annotated[
        list[str] | None,
        Option(metavar="CLASSES", help="Target class indices, such as 0 or 3,10-19, for one generator."),
    ] = None,
    size: GeneratorSize = None,
    grey: Grey = None,
    width: Annotated[float, Option(metavar="F", help="Channel count multiplier. The paper uses 1.")] = 1.0,
    kappa: Annotated[float, Option(metavar="K", help="The margin of the hinge loss.")] = 200.0,
    diversity: Annotated[
        float,
        Option(metavar="W", help="Weight of the perturbation similarity penalty. The paper uses 0."),
    ] = 10.0,
    one_at_a_time: Annotated[
        bool, Option("--one-at-a-time", help="Sample one surrogate per step instead of using all.")
    ] = False,
    keep_first_surrogate: Annotated[
        bool,
        Option(
            "--keep-first-surrogate", help="With --one-at-a-time, also use the first surrogate in each step."
        ),
    ] = False,
    saturation_penalty: Annotated[
        float, Option(metavar="W", help="Penalise large inputs of the final tanh. The weight decays to 0.")
    ] = 0.0,
    surrogate_zoom: Annotated[
        float,
        Option(metavar="F", help="Rescale each perturbed image by up to this fraction for the surrogates."),
    ] = 0.0,
    start: Annotated[
        Path | None, Option(metavar="FILE", help="Initialise from a TREMBA generator, or from textures.")
    ] = None,
    labels: options.Labels = None,
    label_offset: options.LabelOffset = None,
    label_reading: options.LabelReading = None,
    limit: Limit = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    std: options.Std = None,
    surrogate_size: Annotated[
        str | None, Option(metavar="H,W", help="The input size of surrogates that do not specify one.")
    ] = None,
    **training: Any,
) -> None:
    """Train TREMBA's generator against surrogates. The input shape defaults to the first surrogate's.

    After an interruption, the same command resumes.
    """
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.generator import Goal, prepare_tremba

        generator = prepare_tremba(
            surrogate,
            _build_training_data(flags),
            out,
            _build_schedule(training),
            Goal(
                parse_eps(eps),
                _parse_target_classes(target or []),
                kappa,
                one_at_a_time,
                diversity,
                keep_first_surrogate,
                saturation_penalty,
                surrogate_zoom,
            ),
            setup=options.build_setup(**flags | {"size": surrogate_size}),
            size=parse_size(size) if size else None,
            grey=grey,
            width=width,
            augmentation=_build_augmentation(training),
            start=start,
            device=training["device"],
        )
    _print_generator_summary(generator, out)


@app.command()
@_add_training_flags(batch_size=32)
def autozoom(
    data: Data,
    out: Out,
    size: GeneratorSize = None,
    grey: Grey = None,
    limit: Limit = None,
    **training: Any,
) -> None:
    """Train AutoZOOM's autoencoder to reconstruct images. The input shape defaults to the first image's.

    After an interruption, the same command resumes.
    """
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.generator import prepare_autozoom

        input_size = parse_size(size) if size else None
        generator = prepare_autozoom(
            _build_training_data(flags),
            out,
            _build_schedule(training),
            size=input_size,
            grey=grey,
            device=training["device"],
        )
    _print_generator_summary(generator, out)


@app.command()
@_add_training_flags(learning_rate=0.001)
def advflow(
    data: Data,
    out: Out,
    size: Annotated[
        str | None, Option(metavar="H,W", help="The flow's input size. Default: the first image's, up to 64.")
    ] = None,
    grey: Grey = None,
    width: Annotated[int, Option(metavar="N", help="Hidden channels in each coupling.")] = 128,
    limit: Limit = None,
    **training: Any,
) -> None:
    """Train AdvFlow's normalising flow on clean images. It supports any victim input size.

    After an interruption, the same command resumes.
    """
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.flow import prepare_advflow

        input_size = parse_size(size) if size else None
        generator = prepare_advflow(
            _build_training_data(flags),
            out,
            _build_schedule(training),
            size=input_size,
            grey=grey,
            width=width,
            device=training["device"],
        )
    _print_generator_summary(generator, out)


@app.command()
@_add_training_flags("flip", "shift")
def classifier(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A network such as fissure.models.mnist:lenet, or file.py:factory."),
    ],
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")],
    eps: Annotated[str, Option(metavar="E", help="L∞ radius for PGD training. 0 disables it.")] = "0",
    pgd_steps: Annotated[int, Option(metavar="N", help="PGD steps for each batch.")] = 7,
    labels: options.Labels = None,
    label_offset: options.LabelOffset = None,
    label_reading: options.LabelReading = None,
    limit: Limit = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    **training: Any,
) -> None:
    """Train a surrogate or victim classifier, with standard or adversarial training.

    After an interruption, the same command resumes.
    """
    flags = dict(locals())
    with require_extra("torch"):
        from fissure.exporters.classifier import prepare_classifier

        prepare_classifier(
            source,
            _build_training_data(flags),
            out,
            _build_schedule(training),
            setup=options.build_setup(**flags),
            augmentation=_build_augmentation(training),
            eps=parse_eps(eps),
            pgd_steps=pgd_steps,
            device=training["device"],
        )
    print(f"Wrote {out}. Give it to `fissure export` as --weights, or to --surrogate as {source}={out}")


def _build_training_data(flags: dict[str, Any]) -> TrainingData:
    from fissure.exporters.training.dataset import TrainingData

    return TrainingData(
        flags["data"],
        flags.get("labels"),
        flags.get("label_offset"),
        flags["limit"],
        flags.get("label_reading"),
    )


def _build_schedule(flags: dict[str, Any]) -> Schedule:
    from fissure.exporters.training.loop import Schedule

    return Schedule(**_select_fields(Schedule, flags))


def _build_augmentation(flags: dict[str, Any]) -> Augmentation:
    from fissure.exporters.training.augmentation import Augmentation

    return Augmentation(**_select_fields(Augmentation, flags))


def _select_fields(dataclass_type: type, flags: dict[str, Any]) -> dict[str, Any]:
    return {field.name: flags[field.name] for field in fields(dataclass_type) if field.name in flags}


def _parse_target_classes(target_arguments: list[str]) -> tuple[int, ...]:
    """Parse comma-separated class indices and inclusive ranges."""
    class_indices: set[int] = set()
    for token in (token for text in target_arguments for token in text.split(",")):
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", token.strip())
        class_range = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not class_range:
            raise InputError(
                f"--target has {token!r}. Expected class indices or ascending ranges, such as 3,10-19."
            )
        class_indices.update(class_range)
    return tuple(sorted(class_indices))


def _print_generator_summary(generator: Generator, output_path: Path) -> None:
    shape_text, latent_shape_text = (
        "x".join(map(str, dims)) for dims in (generator.shape, generator.latent_shape)
    )
    print(
        f"Wrote {output_path}: a prior for --attack {generator.kind} on {shape_text} inputs, with a latent "
        f"of {latent_shape_text}."
    )
