"""python -m torch_qlinear_xpu COMMAND. Each command is a module with `run`, and `add_arguments` if it has any."""

import argparse
import sys

import torch

from .cli import bench, check, demo, generate, quantize
from .cli.hub_timeout import limit_hub_timeout

limit_hub_timeout()
parser = argparse.ArgumentParser(prog="python -m torch_qlinear_xpu")
commands = parser.add_subparsers(required=True)
for command in (demo, check, bench, quantize, generate):
    name = command.__name__.rpartition(".")[2]
    command_parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
    command_parser.set_defaults(run=command.run)
    if hasattr(command, "add_arguments"):
        command.add_arguments(command_parser)
arguments = vars(parser.parse_args())
with torch.no_grad():
    sys.exit(arguments.pop("run")(**arguments))
