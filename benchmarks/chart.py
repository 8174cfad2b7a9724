"""`python -m benchmarks.chart FIGURES.json CHART.svg` draws tieout's ratio to the best peer for each kind of work."""

import argparse
import json
import math
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 190, 530, 44, 26
TEXT, MET, MISSED = "#77808a", "#2f81f7", "#d9730d"  # each can be read on white and on black
STEPS = [step * 10**power for power in range(-3, 4) for step in (1, 2, 5)]


def draw(rows):
    """Bars start at 1, where the two are equal, on a logarithmic axis."""
    values = [1, 2, *(row[key] for row in rows for key in ("figure", "at_least"))]
    low, high = max(s for s in STEPS if s <= min(values)), min(s for s in STEPS if s >= max(values))
    bottom = TOP + ROW * len(rows)

    def x(value):
        return round(LEFT + (RIGHT - LEFT) * math.log(value / low) / math.log(high / low), 1)

    def text(left, y, words, more=""):
        return f'<text x="{left}" y="{y}" {more}>{escape(words)}</text>'

    def mark(left, y):
        return f'<path d="M{left} {y - 10}v20" stroke="{TEXT}" stroke-width="3"/>'

    title = "Times better than the best peer"
    parts = [f"<title>{title}</title>", text(LEFT, 20, title, 'font-weight="bold"')]
    parts += [mark(RIGHT - 48, 16), text(RIGHT, 20, "target", 'text-anchor="end"')]
    for step in STEPS[STEPS.index(low) : STEPS.index(high) + 1]:
        parts.append(f'<path d="M{x(step)} {TOP - 4}V{bottom}" stroke="{TEXT}" opacity="{1 if step == 1 else 0.25}"/>')
        parts.append(text(x(step), bottom + 16, f"{step:g}×", 'text-anchor="middle"'))
    for place, row in enumerate(rows):
        y, colour = TOP + ROW * place + ROW // 2, MET if row["met"] else MISSED
        start, end = sorted((x(1), x(row["figure"])))
        parts += [
            text(LEFT - 10, y + 4, row["work"], 'text-anchor="end"'),
            f'<rect x="{start}" y="{y - 6}" width="{end - start:.1f}" height="12" fill="{colour}"/>',
            mark(x(row["at_least"]), y),
            text(RIGHT + 48, y + 4, f"{row['figure']:.3g}×", f'text-anchor="end" font-weight="bold" fill="{colour}"'),
            text(RIGHT + 54, y + 4, row["peer"], 'font-size="11"'),
        ]
    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    style = f'font-family="sans-serif" font-size="12" fill="{TEXT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart")
    parser.add_argument("figures", type=Path, help="what `python -m benchmarks --json` saved")
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    saved = json.loads(options.figures.read_text())
    if not (rows := [target for results in saved.values() for target in results["targets"] if "peer" in target]):
        parser.error(f"{options.figures} has no figure beside a peer")
    options.chart.write_text(draw(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
