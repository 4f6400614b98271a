"""Fit the kernels' polynomials, and write them into csrc/math. Run: make polynomials"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

TAIL_END = 13.4  # Φ(-13.4) is below float32's smallest normal number.
TAIL_SCALE = 0.3125
EXPM1_END = 0.5
TABLE_SCALE = 5.25  # Entries per unit: 32 of them reach 6.


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    target: Callable[[float], float]
    low: float
    high: float
    terms: int
    relative: bool = True


def normal_tail(a: float) -> float:
    return math.erfc(a / math.sqrt(2)) / 2


def scaled_tail(t: float) -> float:
    a = (1 / t - 1) / TAIL_SCALE
    return normal_tail(a) * math.exp(a * a / 2) / t


SCALED_TAIL = "Phi(-a) exp(a^2 / 2) / x, where x = 1 / (1 + kTailScale a)"
SMALLEST_T = 1 / (1 + TAIL_SCALE * TAIL_END)
FITS = [
    Fit(
        "log2_normal_tail",
        "log2 Phi(-x)",
        lambda a: math.log2(normal_tail(a)),
        low=0,
        high=TAIL_END,
        terms=10,
        relative=False,
    ),
    Fit("scaled_tail_16", SCALED_TAIL, scaled_tail, SMALLEST_T, 1, terms=6),
    Fit("scaled_tail_32", SCALED_TAIL, scaled_tail, SMALLEST_T, 1, terms=9),
    Fit("exp2_fraction", "2^x", lambda x: 2**x, -0.5, 0.5, terms=7),
    Fit(
        "expm1_ratio", "(1 - exp(-x)) / x", lambda x: -math.expm1(-x) / x, 1e-30, EXPM1_END, terms=6
    ),
]


def minimax(basis: Array, values: Array) -> Array:
    """Lawson's method: least squares, reweighted until the error's peaks are level."""
    weights = np.ones_like(values)
    norms = np.abs(basis).max(axis=0)
    for _ in range(300):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / norms * root[:, None], values * root)[0] / norms
        weights *= np.abs(basis @ solution - values) + 1e-30
        weights /= weights.sum()
    return np.asarray(solution)


def solve(fit: Fit) -> tuple[list[float], float]:
    """Return float32 coefficients, constant first, and the largest error that they leave."""
    x = fit.low + (fit.high - fit.low) * (1 - np.cos(np.linspace(0, np.pi, 2000))) / 2
    values = np.array([fit.target(point) for point in x])
    scale = values if fit.relative else np.ones_like(values)
    basis = np.vander(x, fit.terms, increasing=True) / scale[:, None]
    remainder = values / scale
    coefficients: list[float] = []
    # Round one coefficient at a time, so that the others make up for its rounding.
    for degree in reversed(range(fit.terms)):
        coefficients.insert(0, float(np.float32(minimax(basis[:, : degree + 1], remainder)[-1])))
        remainder = remainder - coefficients[0] * basis[:, degree]
    return coefficients, float(np.abs(remainder).max())


def literals(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.8e}f" for number in numbers)


def polynomials() -> Iterator[str]:
    yield f"constexpr float kTailEnd = {TAIL_END}f;"
    yield f"constexpr float kTailScale = {TAIL_SCALE}f;"
    yield f"constexpr float kExpm1End = {EXPM1_END}f;\n"
    for fit in FITS:
        coefficients, error = solve(fit)
        kind = "Relative" if fit.relative else "Absolute"
        yield f"// {fit.meaning}.\n// {kind} error {error:.1e} on [{fit.low:.3g}, {fit.high:.3g}]."
        yield f"FUSED_OPS_INLINE float {fit.name}(float x) {{"
        yield f"  return horner(x, {literals(coefficients)});\n}}\n"


def tail_tables() -> Iterator[str]:
    def piece(n: int, terms: int) -> list[float]:
        return solve(Fit("", "", lambda x: normal_tail((n + x) / TABLE_SCALE), -0.5, 0.5, terms))[0]

    yield f"constexpr float kTailTableScale = {TABLE_SCALE}f;\n"
    yield "// Phi(-(n + x) / kTailTableScale) is the sum of table[k][n] x^k, for |x| <= 1/2."
    for bits, terms in ((16, 5), (32, 6)):
        rows = zip(*(piece(n, terms) for n in range(32)), strict=True)
        yield f"constexpr float kTailTable{bits}[{terms}][32] = {{"
        yield from (f"{{{literals(row)}}}," for row in rows)
        yield "};\n"


def write_header(name: str, includes: str, body: Iterable[str]) -> None:
    lines = [
        "// Written by tools/fit_polynomials.py: change that script, not this file.",
        f"#pragma once\n\n{includes}\nnamespace fused_ops::math {{\n",
        *body,
        "}  // namespace fused_ops::math\n",
    ]
    (Path(__file__).parent.parent / "csrc" / "math" / name).write_text("\n".join(lines))


if __name__ == "__main__":
    write_header("polynomials.h", '#include "math/horner.h"\n', polynomials())
    write_header("tail_table.h", "", tail_tables())
