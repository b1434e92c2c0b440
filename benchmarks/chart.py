"""Draws docs/speed.svg from the last results of `benchmarks.generation` and the `models` section."""

import re

from matplotlib import pyplot

from .common import ROOT
from .models import ROWS
from .results import compute_speedup, find_fastest_peer, load_results

GENERATION_SHAPE = " 1 × 256"
FASTER_COLOR, SLOWER_COLOR, NOTE_COLOR = "#0b5cad", "#9db4cc", "#666666"


def draw_panel(axes, title, rows):
    speedups = [compute_speedup(rates) for rates in rows.values()]
    colors = [FASTER_COLOR if speedup >= 1 else SLOWER_COLOR for speedup in speedups]
    axes.barh(list(rows), speedups, height=0.65, color=colors)
    for index, (speedup, rates) in enumerate(zip(speedups, rows.values(), strict=True)):
        text = f"{speedup:.2f}× {find_fastest_peer(rates)}"
        axes.annotate(text, (max(speedup, 1), index), (4, 0), textcoords="offset points", va="center", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(title, loc="left", size=9, weight="bold")
    axes.set_xticks([1], ["fastest peer"], color=NOTE_COLOR, size=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()
    axes.margins(x=0.7, y=0.03)  # for the annotations


def run():
    generation, models = load_results("generation"), load_results("models")
    if generation["machine"] != models["machine"]:
        raise SystemExit(f"generation.json is from {generation['machine']!r}, models.json from {models['machine']!r}")
    pattern = re.compile(rf"{GENERATION_SHAPE}\b")
    generation_rows = {
        pattern.sub("", label): row for label, row in generation["rows"].items() if pattern.search(label)
    }
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 2.8), layout="constrained", sharex=True)
    draw_panel(left, f"SmolLM2, prompt of{GENERATION_SHAPE} tokens", generation_rows)
    draw_panel(
        right, "One forward pass, int8", {label: models["rows"][label] for label in ROWS if label in models["rows"]}
    )
    machine = models["machine"].removeprefix("cpu: ")
    figure.supxlabel(f"Speed as a multiple of the fastest peer. {machine}", color=NOTE_COLOR, size=8)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})
