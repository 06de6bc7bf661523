"""Draw what `yardstick.py --json` wrote, and print it as a Markdown table. Needs matplotlib.

python plot.py figures.json picture.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"triton": "#9aa3ad", "headrace": "#0b6fb8"}


def main(figures: str, picture: str) -> None:
    races = {compiler: result["races"] for compiler, result in json.loads(Path(figures).read_text()).items()}
    names = [name for name in races["headrace"] if name in races["triton"]]
    speed = {c: [races[c][name]["vendor_ms"] / races[c][name]["ms"] for name in names] for c in COLOURS}

    print("| Workload | Triton | Headrace | Over Triton |\n|---|---|---|---|")
    for name, theirs, ours in zip(names, speed["triton"], speed["headrace"], strict=True):
        print(f"| {name} | {theirs:.3f} | {ours:.3f} | {ours / theirs:.3f} |")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.26 * len(names) + 0.9), layout="constrained")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.hlines(names, speed["triton"], speed["headrace"], color="#d5dae0", linewidth=3, zorder=1)
    for compiler, colour in COLOURS.items():
        axes.scatter(speed[compiler], names, color=colour, label=compiler.capitalize(), zorder=2)
    axes.invert_yaxis()
    axes.set_xlabel("speed over the vendor's library, or over a plain copy")
    axes.legend(loc="upper left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
