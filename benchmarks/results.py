"""Results as JSON files: {"machine": description, "rows": {row label: {contender: rate}}}. Higher rates are faster."""

import json

import torch

from torch_qlinear_xpu.cli.machine import describe_device

from .common import CACHE
from .environment import IS_CAPPED_TO_AVX2

OURS = "ours"


def find_fastest_peer(rates):
    return max((name for name in rates if not name.startswith(OURS)), key=rates.get)


def compute_speedup(rates):
    return rates[OURS] / rates[find_fastest_peer(rates)]


def load_results(name):
    return json.loads((CACHE / f"{name}.json").read_text())


def save_results(name, rows):
    """Keeps the other rows of earlier runs on the same machine, so that one row can be measured again."""
    path, machine = CACHE / f"{name}.json", describe_device(torch.device("cpu"))
    if IS_CAPPED_TO_AVX2:  # capped rows lack a peer, so they must not merge with uncapped rows
        machine += ", peers capped to AVX2"
    if path.exists() and (previous := load_results(name)).get("machine") == machine:
        rows = previous["rows"] | rows
    path.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
