"""The manual's tables, in Markdown. Each public function is named by a marker in a page."""

from collections.abc import Callable, Iterable, Sequence

from results import TIE, Case, Results

LAYERS = {
    "32768x320x1280": "Stable Diffusion 1.5",
    "8192x640x2560": "SDXL",
    "2048x1280x5120": "SDXL",
    "16384x768x1152": "ModernBERT",
    "4096x2048x16384": "Gemma 2B",
    "8192x4096x14336": "Llama 8B",
    "16x4096x14336": "Llama 8B, decoding",
    "8192x1280x3420": "Qwen2.5-VL",
}
MODELS = {
    "llama": "Llama 1B",
    "llama_8b": "Llama 8B",
    "qwen3": "Qwen3 0.6B",
    "moe": "Qwen3 MoE",
    "qwen3_5": "Qwen3.5",
    "modernbert": "ModernBERT-base",
    "flan_t5": "flan-T5-base",
    "bert": "BERT base",
    "vit": "ViT base",
    "gpt2": "GPT-2",
    "vae": "Stable Diffusion VAE",
    "wan_vae": "Wan VAE",
    "resnet": "ResNet-50",
    "flux": "Flux",
    "wan": "Wan 1.3B",
    "qwen_image": "Qwen-Image",
    "stable_diffusion": "Stable Diffusion UNet",
    "sdxl": "SDXL UNet",
}
STEPS = {
    "lora": "bfloat16 LoRA",
    "lora_defaults": "LoRA",
    "lora_short": "LoRA on 2 × 512",
    "lora_dropout": "LoRA with dropout",
    "checkpointing": "checkpointed",
    "autocast": "mixed precision",
}
_ROW_WORDS = ("norm", "rotary", "cross_entropy", "conv1d")
CONTENDERS = {
    "eager": "Eager",
    "ours": "Patched",
    "liger": "Liger",
    "compile": "Compile",
    "ours compiled": "Patched, compiled",
}


def model_rows(saved: Results) -> dict[str, Case]:
    """By title."""
    return {
        f"{title}, {STEPS.get(step, step)}": case
        for model, title in MODELS.items()
        for key, case in saved.group("model").items()
        if (step := key.removeprefix(f"{model}-")) != key
    }


def over_eager(case: Case, contender: str) -> float:
    ratios = case["ratios"] | {"ours": 1.0}
    return ratios["eager"] / ratios[contender]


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
    return f"{ratio:.0%}" if peer == "ceiling" else f"{ratio:.2f}×"


def _mebibytes(case: Case, *contenders: str) -> str:
    return " / ".join(f"{case['peak_bytes'][name] / 2**20:.0f}" for name in contenders)


def setting(saved: Results) -> str:
    place = "Measured on one {card}, with torch {torch} and {threads} CPU threads, by"
    return "\n".join([place.format(**saved.machine), "", "```sh", *saved.commands, "```"])


def _layers(saved: Results, operator: str) -> str:
    def row(shape: str, case: Case) -> list[str]:
        ratios = _ratio(case, "eager"), _ratio(case, "compile")
        peaks = _mebibytes(case, "ours", "eager", "compile")
        return [LAYERS[shape], shape.replace("x", ", "), _time(case), *ratios, peaks]

    head = ["Layer", "Rows, K, width", "Ours", "Eager", "Compile"]
    cases = [(k.split()[1], c) for k, c in saved.group("device").items() if k.startswith(operator)]
    return _table([*head, "Peak MiB: ours / eager / compile"], (row(*each) for each in cases))


def linear_glu(saved: Results) -> str:
    return _layers(saved, "linear_glu")


def gated_mlp(saved: Results) -> str:
    return _layers(saved, "gated_mlp")


def mlp(saved: Results) -> str:
    def row(name: str, case: Case) -> list[str]:
        shape = _title(name).split(" ", 1)[1].replace("×", ", ")
        ratios = _ratio(case, "eager"), _ratio(case, "compile")
        return [shape, _time(case), *ratios, _mebibytes(case, "ours", "eager", "compile")]

    rows = (row(k, case) for k, case in saved.group("device").items() if k.startswith("mlp"))
    head = ["Rows, K, width", "Ours", "Eager", "Compile"]
    return _table([*head, "Peak MiB: ours / eager / compile"], rows)


def lora_linear(saved: Results) -> str:
    def row(name: str, case: Case) -> list[str]:
        ratios = (_ratio(case, peer) for peer in ("eager", "compile", "base alone"))
        shape = _title(name).split(" ", 1)[1].replace("×", ", ")
        return [shape, _time(case), *ratios, _mebibytes(case, "ours", "eager", "compile")]

    rows = (row(*item) for item in saved.group("device").items() if "lora" in item[0])
    head = ["Rows, K, outputs", "Ours", "Eager", "Compile", "The base alone"]
    return _table([*head, "Peak MiB: ours / eager / compile"], rows)


def delta_rule(saved: Results) -> str:
    def row(name: str, case: Case) -> list[str]:
        shape = _title(name).split(" ", 1)[1].replace("×", ", ")
        ratios = (
            _ratio(case, peer) if peer in case["ratios"] else "–" for peer in ("eager", "fla")
        )
        return [shape, _time(case), *ratios, _mebibytes(case, "ours", "eager")]

    rows = (row(*item) for item in saved.group("device").items() if "delta_rule" in item[0])
    head = [
        "Batch, tokens, heads, features",
        "Ours",
        "transformers' loop",
        "flash-linear-attention",
    ]
    return _table([*head, "Peak MiB: ours / the loop"], rows)


def _bound_by_memory(saved: Results, of_rows: bool) -> str:
    def row(name: str, case: Case) -> list[str]:
        is_tiny = case["microseconds"]["ceiling"] < 1
        ceiling = "–" if is_tiny else _ratio(case, "ceiling")
        compiled = _ratio(case, "compile")
        if "liger" in case["ratios"]:
            compiled += f"; Liger {_ratio(case, 'liger')}"
        return [_title(name), _time(case), _ratio(case, "eager"), compiled, ceiling]

    cases = ((k, c) for k, c in saved.group("device").items() if "ceiling" in c["ratios"])
    rows = (row(k, c) for k, c in cases if any(word in k for word in _ROW_WORDS) == of_rows)
    return _table(["Case", "Ours", "Eager", "Compile", "Ceiling"], rows)


def elementwise(saved: Results) -> str:
    return _bound_by_memory(saved, of_rows=False)


def norms(saved: Results) -> str:
    return _bound_by_memory(saved, of_rows=True)


def losses(saved: Results) -> str:
    def row(shape: str, case: Case) -> list[str]:
        peers = "eager", "compile", "liger"
        ratios = (_ratio(case, peer) for peer in peers)
        return [shape.replace("x", ", "), _time(case), *ratios, _mebibytes(case, "ours", *peers)]

    cases = saved.group("device").items()
    rows = (row(k.split()[1], c) for k, c in cases if k.startswith("linear_cross_entropy"))
    head = ["Rows, K, classes", "Ours", "Eager", "Compile", "Liger"]
    return _table([*head, "Peak MiB: ours / eager / compile / Liger"], rows)


def log_probs(saved: Results) -> str:
    def row(name: str, case: Case) -> list[str]:
        shape = name.split()[1].replace("x", ", ") + ", frozen head" * ("frozen" in name)
        ratios = (_ratio(case, peer) for peer in ("eager", "compile", "losses"))
        return [shape, _time(case), *ratios, _mebibytes(case, "ours", "eager", "compile")]

    rows = (row(*item) for item in saved.group("device").items() if "log_probs" in item[0])
    head = ["Rows, K, classes", "Ours", "Eager", "Compile", "`linear_cross_entropy`"]
    return _table([*head, "Peak MiB: ours / eager / compile"], rows)


def ignored_rows(saved: Results) -> str:
    shares = {"none": "None", "most": "Three quarters"}
    cases = saved.group("ignored_rows").items()
    rows = ([shares[name], _time(case), _ratio(case, "every row")] for name, case in cases)
    return _table(["Ignored rows", "Patched", "The operator"], rows)


def experts(saved: Results) -> str:
    def row(name: str, case: Case, note: str) -> list[str]:
        title = _title(name).split(" ", 1)[1].replace("×", ", ").replace(" skewed", ", skewed")
        ratios = (_ratio(case, peer) for peer in ("eager", "compile", "ours compiled"))
        peaks = _mebibytes(case, "ours", "eager", "compile") if case["peak_bytes"] else "–"
        return [title + note, _time(case), *ratios, peaks]

    rows = (
        row(name, case, note)
        for group, note in (("device", ""), ("wall_clock", ", wall clock"))
        for name, case in saved.group(group).items()
        if name.startswith("gated_experts")
    )
    head = ["Tokens, K, width, experts, top", "Ours", "Eager", "Compile", "Ours, compiled"]
    return _table([*head, "Peak MiB: ours / eager / compile"], rows)


def ties_and_losses(saved: Results) -> str:
    def titled(group: str, note: str = "") -> dict[str, Case]:
        return {_title(name) + note: case for name, case in saved.group(group).items()}

    models = model_rows(saved)
    peaks = {title: case["peak_bytes"] for title, case in models.items()}
    cases, lines = models | titled("device") | titled("cpu", ", on the CPU"), []
    for peer, name in {"eager": "eager", "compile": "`torch.compile`", "liger": "Liger"}.items():
        ratios = {title: c["ratios"][peer] for title, c in cases.items() if peer in c["ratios"]}
        slower = [f"{title} ({ratio:.2f}×)" for title, ratio in ratios.items() if ratio < 1 - TIE]
        tied = [title for title, ratio in ratios.items() if abs(ratio - 1) <= TIE]
        shares = {title: p["ours"] / p[peer] for title, p in peaks.items() if peer in p}
        larger = [
            f"{title} (+{share - 1:.0%})" for title, share in shares.items() if share > 1 + TIE
        ]
        groups = ("Slower than", slower), ("Tied with", tied), ("More memory than", larger)
        lines += [f"- **{verdict} {name}:** {'; '.join(rows)}." for verdict, rows in groups if rows]
    return "\n".join(lines)


def _by_contender(saved: Results, cell: Callable[[Case, str], str]) -> str:
    cases = model_rows(saved)
    names = [name for name in CONTENDERS if any(name in c["peak_bytes"] for c in cases.values())]
    rows = (
        [title, *(cell(case, name) if name in case["peak_bytes"] else "–" for name in names)]
        for title, case in cases.items()
    )
    return _table(["Step", *map(CONTENDERS.__getitem__, names)], rows)


def model_speed(saved: Results) -> str:
    def cell(case: Case, name: str) -> str:
        if name == "eager":
            return f"{case['microseconds'][name] / 1e3:.1f} ms"
        error = f" ± {case['errors']['eager']:.3f}" if name == "ours" else ""
        return f"{over_eager(case, name):.2f}×{error}"

    return _by_contender(saved, cell)


def model_kernels(saved: Results) -> str:
    return _by_contender(saved, lambda case, name: f"{case['kernel_microseconds'][name] / 1e3:.1f}")


def model_memory(saved: Results) -> str:
    return _by_contender(saved, _mebibytes)


def without_hopper(saved: Results) -> str:
    def row(title: str, case: Case) -> list[str]:
        kernels = (f"{case['kernel_microseconds'][name] / 1e3:.1f}" for name in ("eager", "ours"))
        eager = f"{case['microseconds']['eager'] / 1e3:.1f}"
        return [title, eager, _ratio(case, "eager"), *kernels]

    head = ["Step", "Eager", "Patched", "Eager's kernels", "Patched kernels"]
    return _table(head, (row(*item) for item in model_rows(saved).items()))


def generation(saved: Results) -> str:
    def row(key: str, case: Case) -> list[str]:
        model, prompts = key.split("-")
        time = {name: f"{each / 1e3:.2f}" for name, each in case["microseconds"].items()}
        peers = (
            f"{time[peer]} ({_ratio(case, peer)})" if peer in time else "–"
            for peer in ("eager", "compile")
        )
        kernels = f"{case['kernel_microseconds']['ours'] / 1e3:.2f}"
        return [MODELS[model], prompts.replace("x", " × "), time["ours"], kernels, *peers]

    head = ["Model", "Prompts", "With graphs", "Its kernels", "Eager", "Compile"]
    return _table(head, (row(*item) for item in saved.group("generation").items()))


def replayed_calls(saved: Results) -> str:
    names = "ours", "queued", "ceiling", "patched", "eager"
    rows = (
        [MODELS[model], *(f"{case['microseconds'][name] / 1e3:.1f}" for name in names)]
        for model, case in saved.group("replayed_call").items()
    )
    return _table(["Model", "With graphs", "Queued", "Its kernels", "Patched", "Eager"], rows)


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
        cells = _time(case), _ratio(case, "eager")
        operator = name.split("-")[1].split()[0]
        rows.setdefault(operator, [f"`{operator}`"]).extend(cells)
    head = ["Operator", "Ours", "Eager", "Ours, `inference_mode`", "Eager"]
    return _table(head, rows.values())


def cpu(saved: Results) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for name, case in saved.group("cpu").items():
        operator, *_, dtype = name.removesuffix(" +backward").split()
        title = f"`{operator}`{', with backward' * name.endswith('+backward')}"
        rows.setdefault((title, dtype), [title, dtype]).append(_ratio(case, "eager"))
    return _table(["Operator", "Dtype", "64 rows", "512 rows", "8,192 rows"], rows.values())
