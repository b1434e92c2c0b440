"""Runs contenders in another process, which may have another interpreter or another build of the library.

The worker measures its own time, so the cost of communication is not included. Its interpreter may lack torch.
"""

import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

TIMING_SOURCE = Path(__file__).parents[1] / "torch_qlinear_xpu/cli/timing.py"


class Worker:
    """A process that has loaded `source`, a Python file whose functions return contenders."""

    def __init__(self, source, python=sys.executable, **environment):
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [python, "-P", __file__, source, str(descriptor)]
            self._process = subprocess.Popen(command, pass_fds=[descriptor], env=os.environ | environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._connection.close()
        self._process.wait()

    def request(self, *message):
        self._connection.send(message)
        return self._connection.recv()

    def call_function(self, function_name, *arguments):
        return self.request("call_function", function_name, arguments)

    def create_contenders(self, function_name, *arguments):
        """Calls a function that returns {name: callable}. Its contenders replace those of the previous call."""
        return {name: RemoteCall(self, name) for name in self.request("create", function_name, arguments)}


@dataclass
class RemoteCall:
    worker: Worker
    name: str

    def __call__(self):
        return self.worker.request("call", self.name, None)

    def time_block(self, call_count):
        return self.worker.request("time", self.name, call_count)


def serve_requests(source, connection):
    functions, time_block = runpy.run_path(source), runpy.run_path(TIMING_SOURCE)["time_block"]
    contenders = {}
    while True:
        try:
            action, name, argument = connection.recv()
        except EOFError:
            return
        match action:
            case "create":
                contenders = functions[name](*argument)
                connection.send(list(contenders))
            case "call_function":
                connection.send(functions[name](*argument))
            case "call":
                connection.send(contenders[name]())
            case "time":
                connection.send(time_block(contenders[name], argument))


if __name__ == "__main__":
    serve_requests(sys.argv[1], Connection(int(sys.argv[2])))
