"""The speed-ups as SVG bar charts: all of them, and a few for the README."""

import math
from xml.sax.saxutils import escape

from tests.bench.report import is_slower

WIDTH, MARGIN, TOP, ROW = 980, 20, 92, 26
PEERS, LEFT, RIGHT = 320, 500, 840
"""Where the peers' names start, and the two ends of the axis."""
TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)

# The chart has a background of its own, so it is legible whatever the page around it does.
COLOURS = {
    "paper": ("#ffffff", "#0d1117"),
    "grid": ("#dde1e6", "#30363d"),
    "ink": ("#1f2328", "#e6edf3"),
    "muted": ("#59636e", "#9ba5b0"),
    "faster": ("#3b82d6", "#4493f8"),
    "slower": ("#cf4a0c", "#f0883e"),
}

HEADLINES = {
    ("dense", "dense", "tuned DDP"): (
        "25M-parameter MLP, one host",
        "2 workers and a server, through shared memory",
    ),
    ("dense", "dense, TCP only", "tuned DDP"): (
        "25M-parameter MLP, one host, TCP only",
        "2 workers and a server, without shared memory",
    ),
    ("resnet-18", "ResNet-18", "tuned DDP"): ("ResNet-18, one host", "2 workers and a server"),
    ("gpt", "4-layer GPT", "tuned DDP"): ("Small GPT, one host", "2 workers and a server"),
    ("elastic-straggler", "elastic, one slow worker", "DDP"): (
        "One of 3 workers is 3 times slower, elastic",
        "Against default DDP; sleeping stands for compute",
    ),
    ("links", "links", "tuned DDP"): (
        "200 Mbit/s links, 4 worker hosts",
        "6M-parameter MLP; the servers have 4 more hosts",
    ),
    ("links-int8", "links, int8", "tuned DDP"): (
        "200 Mbit/s links, int8 (not DDP's weights)",
        "6M-parameter MLP; DDP sends float32",
    ),
}
"""The README's rows. By benchmark, workload and peer: a label, and a line of detail."""
HEADLINE_BENCHMARKS = {name for name, _, _ in HEADLINES}


def chart(speeds):
    """A bar for each ratio, growing either way from 1.0 on a log scale."""
    values = [value for each in speeds for value in (each["ratio"], each["target"]) if value]
    low, high = min(0.75, *values) / 1.05, max(2, *values) * 1.05
    bottom = TOP + ROW * len(speeds)
    title = "Speed-up of Shardstep (higher is better)"

    def place(ratio):
        return LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low)

    shapes = list(_heading(title))
    for tick in (tick for tick in TICKS if low <= tick <= high):
        shapes.append(_box(place(tick) - 0.5, place(tick) + 0.5, TOP, bottom, "grid"))
        shapes.append(_text(place(tick), bottom + 14, f"{tick:g}x", "muted", anchor="middle"))
    for row, each in enumerate(speeds):
        shapes += _row(TOP + ROW * (row + 0.5), place, **each)
    shapes.append(_box(place(1) - 0.75, place(1) + 0.75, TOP - 4, bottom + 2, "ink"))
    return _svg(title, WIDTH, bottom + 36, shapes)


def headline_chart(records, machines):
    """A bar for each of HEADLINES, from 0 on a linear scale. `records` are by name."""
    ratios = {
        (name, each["workload"], each["peer"]): each["ratio"]
        for name, record in records.items()
        for each in record["speeds"]
    }
    title = "Speed-up over tuned DDP (higher is better)"
    width, left, right, top, row = 760, 340, 690, 72, 42
    bottom = top + row * len(HEADLINES)
    scale = (right - left) / max(1, *(ratios[key] for key in HEADLINES))
    shapes = [_text(MARGIN, 28, title, "ink", size=18)]
    for number, (key, (label, detail)) in enumerate(HEADLINES.items()):
        y, ratio = top + row * (number + 0.5), ratios[key]
        slower = is_slower(ratio)
        figure = (f"{ratio:.2f}x (slower)", "slower") if slower else (f"{ratio:.2f}x", "ink")
        shapes += [
            _text(MARGIN, y - 8, label, "ink", size=14),
            _text(MARGIN, y + 9, detail, "muted", size=12),
            _box(left, left + scale * ratio, y - 11, y + 11, "slower" if slower else "faster"),
            _text(left + scale * max(1, ratio) + 8, y, *figure, size=14),
        ]
    notes = (
        f"Measured on {machines}, with no GPU. DDP runs on Gloo.",
        "The hosts on links are network namespaces of that one machine.",
    )
    shapes += [
        _box(left + scale - 0.75, left + scale + 0.75, top - 2, bottom, "ink"),
        _text(left + scale, top - 12, "1x: as fast as DDP", "ink", anchor="middle", size=12),
        *(_text(MARGIN, bottom + 22 + 17 * n, s, "muted", size=12) for n, s in enumerate(notes)),
    ]
    return _svg(title, width, bottom + 58, shapes)


def _svg(title, width, height, shapes):
    dark = " ".join(f".{name} {{ fill: {colour} }}" for name, (_, colour) in COLOURS.items())
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
            'font-size="13" role="img">',
            f"<title>{escape(title)}</title>",
            f"<style>@media (prefers-color-scheme: dark) {{ {dark} }}</style>",
            _box(0, width, 0, height, "paper"),
            *shapes,
            "</svg>\n",
        ]
    )


def _heading(title):
    yield _text(MARGIN, 28, title, "ink", size=18)
    for x, name in ((LEFT, "faster"), (LEFT + 90, "slower")):
        yield _box(x, x + 16, 22, 34, name)
        yield _text(x + 22, 28, name, "ink")
    yield _diamond(LEFT + 186, 28)
    yield _text(LEFT + 198, 28, "target", "ink")
    columns = {MARGIN: "Workload", PEERS: "Compared with", LEFT: "Speed-up, on a log scale"}
    for x, words in columns.items():
        yield _text(x, TOP - 20, words, "muted")


def _row(y, place, workload, peer, ratio, target):
    colour = "slower" if is_slower(ratio) else "faster"
    yield _text(MARGIN, y, workload, "ink")
    yield _text(PEERS, y, peer, "muted")
    yield _box(*sorted((place(1), place(ratio))), y - 8, y + 8, colour)
    yield _text(RIGHT + 46, y, f"{ratio:.2f}x", colour if is_slower(ratio) else "ink", anchor="end")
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
