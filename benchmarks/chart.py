"""Draws the README's chart from the table of training steps in docs/benchmarks.md.

python benchmarks/chart.py > docs/steps.svg
"""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
STEPS = {
    "Scoring 8 TruthfulQA": "Scoring multiple choice",
    "8 completions": "One prompt, 8 answers",
    "DPO": "DPO, against TRL",
    "80 MS MARCO": "Passages of unlike length",
    "4 Alpaca": "Fine-tuning on chats",
    "32 CoLA": "Short sentences",
    "32 Natural": "Passages of like length",
}
LEFT, WIDTH, TOP, PITCH = 210, 330, 40, 30


def figures(step):
    """The baseline's seconds, and how many times faster the way in bold is."""
    rows = PAGE.read_text("utf-8").partition(f"\n| {step}")[2]
    return float(rows.split("|")[2]), float(re.search(r"\*\*([\d.]+)\*\*", rows)[1])


def chart():
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{TOP + PITCH * len(STEPS) + 6}" font-size="14">'
    yield '<rect width="100%" height="100%" fill="white"/><g font-family="sans-serif" fill="#222">'
    yield f'<text x="{LEFT}" y="24">Time of a step <tspan fill="#1f6fb5" font-weight="bold">with plait</tspan>'
    yield ' and <tspan fill="#777" font-weight="bold">without it</tspan></text>'
    for row, (step, label) in enumerate(STEPS.items()):
        (seconds, ratio), y = figures(step), TOP + PITCH * row
        yield f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>'
        for width, colour in ((WIDTH, "#d4d4d4"), (WIDTH / ratio, "#1f6fb5")):
            yield f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>'
        yield f'<text x="{LEFT + WIDTH + 10}" y="{y + 15}"><tspan font-weight="bold">{ratio:.1f}× faster</tspan>'
        yield f", {seconds:.1f} s to {seconds / ratio:.1f} s</text>"
    yield "</g></svg>"


if __name__ == "__main__":
    print("".join(chart()))
