"""The `fissure` command."""

import atexit
import gc
import io
import sys
import traceback
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from fissure.cli import attack, export, machine, mitigations, prepare, results
from fissure.cli.display import print_message
from fissure.engine.core.errors import InputError, ServerError, StorageError

_GC_THRESHOLD = 50_000


class _CommandGroup(TyperGroup):
    """Convert the two exception types on which Typer exits with 1, which is reserved for a failed gate."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:
            raise OSError(error.strerror) from error
        except EOFError as error:
            raise RuntimeError(f"EOFError: {error}") from error


app = typer.Typer(
    cls=_CommandGroup,
    help="Evaluate an image classifier's robustness to black-box adversarial attacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time to `--help`
)
for command in (
    *(attack.demo, attack.attack, attack.inspect, results.verify, results.report, results.compare),
    *(results.bases, export.export, machine.bench, machine.doctor),
):
    app.command()(command)
app.command("mitigations")(mitigations.mitigations)
app.add_typer(prepare.app, name="prepare")


def main() -> None:
    # Importing numba and onnx allocates many long-lived objects, which each collection would scan again.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except InputError as error:
        _exit_with_error(error, 2)
    except (StorageError, ServerError) as error:
        _exit_with_error(error, 3)
    except MemoryError as error:
        # The scheduler adds an exception note only if the batch size can be reduced.
        hints = getattr(error, "__notes__", ["Free some memory, or use a machine or --device with more."])
        _exit_with_error(
            f"Out of memory ({str(error) or 'no details'}). {' '.join(hints)} Then rerun to resume.", 3
        )
    except OSError as error:
        _exit_with_error(error, 2)
    except Exception:
        print_message(traceback.format_exc(), sys.stderr)
        _exit_with_error(
            "This is an internal error in fissure, not a result. Please report it with the traceback above.",
            4,
        )


def _exit_with_error(error: object, exit_status: int) -> NoReturn:
    print_message(f"Error: {error}", sys.stderr)
    sys.exit(exit_status)
