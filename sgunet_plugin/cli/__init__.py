"""The `sgunet` command. Each subcommand is a module with `EXAMPLE`, `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from sgunet_plugin import __version__
from sgunet_plugin.cli import bundle, convert, evaluate, export, import_, measure, segment, serve
from sgunet_plugin.errors import exit_with_one_line
from sgunet_plugin.startup import own_process

COMMANDS = {
    "segment": segment,
    "measure": measure,
    "convert": convert,
    "serve": serve,
    "evaluate": evaluate,
    "import": import_,
    "export": export,
    "bundle": bundle,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sgunet", description="Segment abdominal organs in seconds on a CPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        text, example = module.__doc__, f"Example: sgunet {module.EXAMPLE}"
        module.add_arguments(commands.add_parser(name, help=text, description=text, epilog=example))
    options = parser.parse_args(arguments)
    try:
        with exit_with_one_line(), own_process():
            COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        sys.exit(130)
