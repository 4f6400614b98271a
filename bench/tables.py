"""The manual's tables, in Markdown. Each public function is named by a marker in a page."""

from collections.abc import Iterable, Sequence

from results import Case, Results

LAYERS = {
    "32768x320x1280": "Stable Diffusion 1.5",
    "8192x640x2560": "SDXL",
    "2048x1280x5120": "SDXL",
    "16384x768x1152": "ModernBERT",
    "4096x2048x16384": "Gemma 2B",
    "8192x4096x14336": "Llama 8B",
    "16x4096x14336": "Llama 8B, decoding (not fused)",
    "8192x1280x3420": "Qwen2.5-VL (not fused)",
}
MODELS = {
    "stable_diffusion": "Stable Diffusion 1.5 UNet",
    "modernbert": "ModernBERT-base",
    "flan_t5": "flan-T5-base",
    "gemma": "Gemma 2B, 4 layers",
}
STEPS = {"infer": "inference", "train": "training"}


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _title(name: str) -> str:
    operator, rest = name.split(" ", 1)
    rest = rest.replace("x", "×").replace(" bfloat16", "").replace(" +backward", ", with backward")
    return f"`{operator}` {rest}"


def _time(case: Case) -> str:
    time = case["microseconds"]["ours"]
    return f"{time:.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def _ratio(case: Case, peer: str) -> str:
    ratio = case["ratios"][peer]
    text = f"{ratio:.0%}" if peer == "ceiling" else f"{ratio:.2f}×"
    return text + " (missed)" * (ratio < case["targets"].get(peer, 0))


def _target(case: Case) -> str:
    targets = case["targets"]
    if "ceiling" in targets:
        return f"{targets['ceiling']:.0%} of ceiling"
    return f"{targets['compile']:g}× compile" if targets["compile"] > 1 else "tie"


def _mebibytes(case: Case, *contenders: str) -> str:
    return " / ".join(f"{case['peak_bytes'][name] / 2**20:.0f}" for name in contenders)


def setting(saved: Results) -> str:
    place = (
        "Measured on one {card}, with torch {torch} and {threads} CPU threads, from the release\n"
        "wheel of fused_ops {version}, by"
    )
    return "\n".join([place.format(**saved.machine), "", "```sh", *saved.commands, "```"])


def _layers(saved: Results, operator: str) -> str:
    def row(shape: str, case: Case) -> list[str]:
        ratios = _ratio(case, "eager"), _ratio(case, "compile")
        peaks = _mebibytes(case, "ours", "eager", "compile")
        return [LAYERS[shape], shape.replace("x", ", "), _time(case), *ratios, _target(case), peaks]

    head = ["Layer", "Rows, K, width", "Ours", "Eager", "Compile", "Target"]
    cases = [(k.split()[1], c) for k, c in saved.group("device").items() if k.startswith(operator)]
    return _table([*head, "Peak MiB: ours / eager / compile"], (row(*each) for each in cases))


def linear_glu(saved: Results) -> str:
    return _layers(saved, "linear_glu")


def gated_mlp(saved: Results) -> str:
    return _layers(saved, "gated_mlp")


def elementwise(saved: Results) -> str:
    def row(name: str, case: Case) -> list[str]:
        is_tiny = case["microseconds"]["ceiling"] < 1
        ceiling = "–" if is_tiny else _ratio(case, "ceiling")
        compiled = _ratio(case, "compile")
        if "liger" in case["ratios"]:
            compiled += f"; Liger {_ratio(case, 'liger')}"
        return [_title(name), _time(case), _ratio(case, "eager"), compiled, ceiling, _target(case)]

    cases = saved.group("device").items()
    rows = (row(name, case) for name, case in cases if "ceiling" in case["ratios"])
    return _table(["Case", "Ours", "Eager", "Compile", "Ceiling", "Target"], rows)


def models(saved: Results) -> str:
    def row(model: str, step: str, mode: str) -> list[str]:
        case = saved.group("model")[f"{model}-{step}-{mode}"]
        peers = [peer for peer in ("unpatched", "liger") if peer in case["ratios"]]
        ratios = [f"{_ratio(case, peer)} ± {case['errors'][peer]:.3f}" for peer in peers]
        return [
            MODELS[model],
            f"{STEPS[step]}, {mode}",
            f"{case['microseconds']['ours'] / 1e3:.1f}",
            *[*ratios, "–"][:2],
            _mebibytes(case, "ours", *peers),
        ]

    head = ["Model", "Step", "Ours, ms", "Unpatched", "Liger", "Peak MiB: ours / unpatched / Liger"]
    modes = "eager", "compiled"
    return _table(head, (row(m, step, mode) for m in MODELS for step in STEPS for mode in modes))


def sweeps(saved: Results) -> str:
    def row(title: str, group: str, peer: str) -> list[str]:
        ratios = sorted(case["ratios"][peer] for case in saved.group(group).values())
        figures = ratios[0], ratios[len(ratios) // 2], ratios[-1]
        return [title, str(len(ratios)), *(f"{figure:.2f}×" for figure in figures)]

    rows = [
        row("Loss, sum and mask, over eager", "sweep", "eager"),
        row("Loss, sum and mask, over compile", "sweep", "compile"),
        row("`linear_glu`, over `F.linear` and `geglu`", "linear_sweep", "unfused"),
    ]
    return _table(["Sweep", "Cases", "Worst", "Median", "Best"], rows)


def host(saved: Results) -> str:
    rows: dict[str, list[str]] = {}
    for name, case in saved.group("host").items():
        cells = _time(case), _ratio(case, "eager"), f"{case['targets']['eager']:g}×"
        operator = name.split("-")[1].split()[0]
        rows.setdefault(operator, [f"`{operator}`"]).extend(cells)
    head = ["Operator", "Ours", "Eager", "Target", "Ours, `inference_mode`", "Eager", "Target"]
    return _table(head, rows.values())


def cpu(saved: Results) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for name, case in saved.group("cpu").items():
        operator, *_, dtype = name.split()
        rows.setdefault((operator, dtype), [f"`{operator}`", dtype]).append(_ratio(case, "eager"))
    return _table(["Operator", "Dtype", "64 rows", "512 rows", "8,192 rows"], rows.values())
