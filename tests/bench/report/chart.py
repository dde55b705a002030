"""The summary as an SVG: a bar for each ratio, growing either way from 1.0 on a log scale."""

import math
from xml.sax.saxutils import escape

WIDTH, MARGIN, TOP, ROW = 900, 20, 92, 26
PEERS, LEFT, RIGHT = 270, 470, 760
"""Where the peers' names start, and the two ends of the axis."""
TICKS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 20)

# The chart has a background of its own, so it is legible whatever the page around it does.
COLOURS = {
    "paper": ("#ffffff", "#0d1117"),
    "grid": ("#dde1e6", "#30363d"),
    "ink": ("#1f2328", "#e6edf3"),
    "muted": ("#59636e", "#9ba5b0"),
    "faster": ("#3b82d6", "#4493f8"),
    "slower": ("#cf4a0c", "#f0883e"),
}


def chart(speeds):
    values = [value for each in speeds for value in (each["ratio"], each["target"]) if value]
    low, high = min(0.75, *values) / 1.05, max(2, *values) * 1.05
    bottom = TOP + ROW * len(speeds)

    def place(ratio):
        return LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low)

    shapes = [_box(0, WIDTH, 0, bottom + 36, "paper"), *_heading()]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        shapes.append(_box(place(tick) - 0.5, place(tick) + 0.5, TOP, bottom, "grid"))
        shapes.append(_text(place(tick), bottom + 14, f"{tick:g}x", "muted", anchor="middle"))
    for row, each in enumerate(speeds):
        shapes += _row(TOP + ROW * (row + 0.5), place, **each)
    shapes.append(_box(place(1) - 0.75, place(1) + 0.75, TOP - 4, bottom + 2, "ink"))
    dark = " ".join(f".{name} {{ fill: {colour} }}" for name, (_, colour) in COLOURS.items())
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 36}" '
            f'viewBox="0 0 {WIDTH} {bottom + 36}" font-family="Helvetica, Arial, sans-serif" '
            'font-size="13" role="img">',
            "<title>Shardstep's speed over its peers</title>",
            f"<style>@media (prefers-color-scheme: dark) {{ {dark} }}</style>",
            *shapes,
            "</svg>\n",
        ]
    )


def _heading():
    yield _text(MARGIN, 28, "Shardstep's speed over its peers", "ink", size=18)
    for x, name in ((LEFT, "faster"), (LEFT + 90, "slower")):
        yield _box(x, x + 16, 22, 34, name)
        yield _text(x + 22, 28, name, "ink")
    yield _diamond(LEFT + 186, 28)
    yield _text(LEFT + 198, 28, "target", "ink")
    for x, words in ((MARGIN, "Workload"), (PEERS, "Peer"), (LEFT, "Ratio, on a log scale")):
        yield _text(x, TOP - 20, words, "muted")


def _row(y, place, workload, peer, ratio, target):
    colour = "faster" if ratio >= 1 else "slower"
    yield _text(MARGIN, y, workload, "ink")
    yield _text(PEERS, y, peer, "muted")
    yield _box(*sorted((place(1), place(ratio))), y - 8, y + 8, colour)
    yield _text(RIGHT + 46, y, f"{ratio:.2f}x", "ink" if ratio >= 1 else colour, anchor="end")
    if target is not None:
        yield _diamond(place(target), y)
        yield _text(RIGHT + 58, y, *(("met", "muted") if ratio >= target else ("missed", "slower")))


def _fill(colour):
    return f'class="{colour}" fill="{COLOURS[colour][0]}"'


def _box(left, right, top, bottom, colour):
    size = f'width="{right - left:.1f}" height="{bottom - top:.1f}"'
    return f'<rect x="{left:.1f}" y="{top:.1f}" {size} {_fill(colour)}/>'


def _diamond(x, y):
    return f'<path d="M{x:.1f} {y - 6:.1f}l5 6l-5 6l-5 -6z" {_fill("ink")}/>'


def _text(x, y, words, colour, anchor="start", size=13):
    place = f'x="{x:.1f}" y="{y + size / 3:.1f}" text-anchor="{anchor}" font-size="{size}"'
    return f"<text {place} {_fill(colour)}>{escape(words)}</text>"
