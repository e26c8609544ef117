"""Draws docs/decoding.svg from the decoding table of docs/performance.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"mpkc": "#1f5fa8", "`--weights plain`": "#8fb8e0", "Tuned PyTorch": "#a6a6a6"}


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## Decoding")[1]
    table = next(part for part in section.split("\n\n") if part.startswith("|"))
    titles, _, *cells = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    rows = [
        row
        for line in cells
        if ((row := dict(zip(titles, line, strict=True)))["Batch"], row["Context"]) == ("1", "128")
    ]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mpkc", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for place, (title, colour) in enumerate(SERIES.items()):
        rates, label = [1000 / float(row[title]) for row in rows], title.strip("`")
        bars = axes.bar(np.arange(len(rows)) + 0.28 * (place - 1), rates, 0.27, color=colour, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    axes.set_xticks(range(len(rows)), [row["Model"] for row in rows])
    axes.set(ylabel="Tokens a second", title="Batch 1, context 128, bf16, H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "decoding.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
