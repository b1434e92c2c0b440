"""Workers in the environment of requirements-benchmark-peers.txt, for peers that have no build for Python 3.15."""

import atexit
import functools

import torch
from torch.utils._pytree import tree_map_only

from .common import ROOT
from .worker import Worker


@functools.cache
def _get_worker(module_name):
    worker = Worker(ROOT / f"benchmarks/{module_name}.py", python=ROOT / "build/peers/bin/python")
    atexit.register(worker.close)
    return worker


def _convert_tensors(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, arguments)


def call_peer_function(module_name, function_name, *arguments):
    return _get_worker(module_name).call_function(function_name, *_convert_tensors(arguments))


def create_peer_contenders(module_name, function_name, *arguments):
    """The function receives the thread count after `arguments`, and returns {label: call}."""
    worker = _get_worker(module_name)
    return worker.create_contenders(function_name, *_convert_tensors(arguments), torch.get_num_threads())
