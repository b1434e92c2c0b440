"""Each elementwise function's largest error against float64, on every 509th float32."""

import sys

import torch

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table

from .common import ROOT


def run():
    sys.path.append(str(ROOT / "tests"))
    from support import oracle

    x, rows = torch.arange(-(2**31), 2**31, 509).int().view(torch.float32), []
    x = x[x.isfinite()]
    for name, (_, alpha, beta) in oracle.FUNCTIONS.items():
        beta = 1.75 if name == "pow" else beta
        exact = oracle.apply_function(name, x.double(), alpha, beta)
        error = (qx.eltwise(x, name, alpha, beta) - exact).abs() / exact.abs().clamp(min=1)
        rows.append([f"`{name}`", f"{error[exact.float().isfinite()].max():.1e}".replace("0.0e+00", "0")])
    print("### Largest |error| ÷ max(1, |f(x)|)\n")
    print_table(["function", "error"] * 3, [sum(rows[first::7], []) for first in range(7)])
