"""Entry point of `python -m covlib`, which is equivalent to the `covlib` command."""

from .cli.main import run_console_command

if __name__ == "__main__":
    run_console_command()
