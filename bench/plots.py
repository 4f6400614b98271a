"""The manual's plots."""

from collections.abc import Callable
from math import nan
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Case, Results
from tables import model_rows, over_eager

COLOURS = "#1769aa", "#b8bec6", "#e3b778"

HEADLINES = {
    "linear_glu 32768x320x1280 bfloat16": "linear_glu, Stable Diffusion 1.5 layer",
    "linear_glu 4096x2048x16384 bfloat16": "linear_glu, Gemma 2B layer",
    "linear_glu 8192x4096x14336 bfloat16": "linear_glu, Llama 8B layer",
    "gated_mlp 16384x768x1152 bfloat16 +backward": "gated_mlp, ModernBERT layer, with backward",
    "gated_experts 8192x2048x768x128x8 bfloat16": "gated_experts, Qwen3 MoE layer",
    "linear_cross_entropy 8192x2048x128256 bfloat16 +backward": "linear_cross_entropy, Llama 1B",
    "add_rms_norm 16384x2048 bfloat16": "add_rms_norm 16384×2048",
    "geglu 32768x1280 bfloat16": "geglu 32768×1280",
    "geglu 32768x1280 bfloat16 +backward": "geglu 32768×1280, with backward",
    "welsch_loss 32x64x56x56 float32": "welsch_loss 32×64×56×56, float32",
    "gelu_sum 65536x512 dim 0 bfloat16": "gelu_sum 65536×512",
    "broadcast_mask 16384x4096 float32": "broadcast_mask 16384×4096, float32",
}


def _bars(axes: Axes, labels: list[str], series: dict[str, list[float]], form: str) -> None:
    height = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(values))]
        bars = axes.barh(places, values, height, color=COLOURS[index], label=name)
        axes.bar_label(bars, fmt=form, padding=2, fontsize=7, bbox={"color": "white", "pad": 0})
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.margins(x=0.15)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)


def operators(saved: Results) -> Figure:
    ratios = [saved.group("device")[name]["ratios"] for name in HEADLINES]
    series = {
        "fused_ops": [ratio["eager"] for ratio in ratios],
        "torch.compile": [ratio["eager"] / ratio["compile"] for ratio in ratios],
    }
    figure = Figure((8, 5.2), layout="constrained")
    axes = figure.subplots()
    _bars(axes, list(HEADLINES.values()), series, "{:.2f}×")
    axes.set_xlabel("Speed-up over eager PyTorch; bfloat16 unless marked")
    axes.legend(frameon=False)
    return figure


def models(saved: Results) -> Figure:
    """Every step that has a compiled contender, and every step of a model that has none."""
    rows = model_rows(saved)
    compiled = {title.split(",")[0] for title, c in rows.items() if "compile" in c["ratios"]}
    rows = {
        title: case
        for title, case in rows.items()
        if "compile" in case["ratios"] or title.split(",")[0] not in compiled
    }

    def series(figure_of: Callable[[Case, str], float]) -> dict[str, list[float]]:
        names = {"ours": "fused_ops.patch", "compile": "torch.compile", "liger": "Liger"}
        return {
            title: [figure_of(c, name) if name in c["peak_bytes"] else nan for c in rows.values()]
            for name, title in names.items()
        }

    figure = Figure((8, 0.4 * len(rows) + 0.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _bars(left, [*rows], series(over_eager), "{:.2f}×")
    peaks = series(lambda case, name: case["peak_bytes"][name] / case["peak_bytes"]["eager"])
    _bars(right, [*rows], peaks, "{:.0%}")
    left.set_xlabel("Speed-up over eager")
    right.set_xlabel("Peak memory, of eager's")
    figure.legend(
        *left.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3
    )
    return figure


def draw(saved: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Text stays text, and a fixed salt keeps an unchanged plot's file unchanged.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        for plot in (operators, models):
            figure = plot(saved)
            figure.suptitle("{card}, torch {torch}".format(**saved.machine))
            figure.savefig(
                folder / f"{plot.__name__}.svg", metadata={"Date": None, "Creator": None}
            )
