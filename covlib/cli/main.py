"""Entry point of the `covlib` command: dispatch, and conversion of exceptions to messages."""

import re
import signal
import sys
from collections.abc import Callable, Collection

from ..exceptions import CovlibError
from .arguments import CLASSIFIER_COMMANDS, build_parser
from .streams import defer_stream_errors


def run_console_command() -> None:
    """Configure this process's signals and standard output, and call `main`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers stop too.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main()


def main(argv: list[str] | None = None) -> None:
    """Run one command.

    Args:
        argv: The arguments after `covlib`. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With a message, if the command is interrupted or fails for a reason that the
            user can correct.
    """
    options = vars(build_parser().parse_args(argv))
    command_name = options.pop("command")
    try:
        with defer_stream_errors():
            _import_command(command_name)(**options)
    except ModuleNotFoundError as error:
        sys.exit(f"covlib: this command needs {error.name}. In a clone, run: pip install '.[lab]'")
    except CovlibError as error:
        sys.exit(f"covlib: {_replace_parameters_with_flags(str(error), options)}")
    except MemoryError as error:
        sys.exit(f"covlib: out of memory. {error}".strip())
    except KeyboardInterrupt:
        sys.exit("covlib: interrupted. Finished work is saved; run the same command to resume.")


def _import_command(name: str) -> Callable[..., None]:
    """Return the function that implements the command `name`, importing only its module."""
    if name in CLASSIFIER_COMMANDS:
        from .classifier_commands import COMMANDS
    else:
        from .study_commands import COMMANDS
    return COMMANDS[name]


def _replace_parameters_with_flags(message: str, option_names: Collection[str]) -> str:
    """Replace each option name in backticks with its flag: `data_dir` becomes --data-dir."""

    def get_replacement(match: re.Match[str]) -> str:
        return "--" + match[1].replace("_", "-") if match[1] in option_names else match[0]

    return re.sub(r"`(\w+)`", get_replacement, message)
