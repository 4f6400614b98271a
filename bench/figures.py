"""Writes the manual's tables and plots from the saved results.

Each table stands between a line `<!-- name -->` and a line `<!-- end -->`. With
`<!-- name: card -->`, it comes from the results of another card than the usual one.
"""

import argparse
import re
import sys
from pathlib import Path

import results
import tables

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/benchmarks.md"


def with_tables(text: str, saved: results.Results) -> str:
    def fill(match: re.Match[str]) -> str:
        marker, name, card = match.groups()
        table = getattr(tables, name)(results.load(card) if card else saved)
        return f"{marker}\n{table}\n<!-- end -->"

    return re.sub(r"(<!-- (\w+)(?:: ([\w ]+))? -->)\n.*?<!-- end -->", fill, text, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--save", nargs="+", type=Path, metavar="JSON", help="first save these runs"
    )
    action.add_argument(
        "--check", action="store_true", help="only check that the tables are current"
    )
    arguments = parser.parse_args()
    if arguments.save:
        results.save(results.read_runs(arguments.save))
    saved = results.load(results.PUBLISHED_CARD)
    text = with_tables(PAGE.read_text(), saved)
    if arguments.check:
        if text != PAGE.read_text():
            sys.exit(f"The tables in {PAGE.name} are stale. Run: make figures")
        print("The tables are current.")
        return

    import plots  # Only drawing needs matplotlib.

    PAGE.write_text(text)
    plots.draw(saved, ROOT / "docs/plots")


if __name__ == "__main__":
    main()
