"""What a benchmark finds. Each call prints, and adds to the record that is being kept, if any."""

import contextlib

_records = []


class Skipped(Exception):
    """This machine or user cannot run the benchmark."""


@contextlib.contextmanager
def recording():
    """Yields plain data: "blocks" for the benchmark's section, and "speeds" for the summary."""
    _records.append({"blocks": [], "speeds": []})
    try:
        yield _records[-1]
    finally:
        _records.pop()


def _keep(where, **item):
    for record in _records:
        record[where].append(item)


def title(name, text):
    print(f"\n{name}: {text}", flush=True)
    _keep("blocks", text=text)


def table(header, rows, samples=None):
    """Cells are text. `samples` are the measurements behind them, which are only recorded."""
    rows = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(f"  {label:{widths[0]}}", *map(str.rjust, cells, widths[1:]), sep="   ", flush=True)
    _keep("blocks", table=rows, samples=samples)


def note(text):
    print(f"  {text}", flush=True)
    _keep("blocks", note=text)


def curves(panel, label, seeds):
    """For a plot: each seed's steps and losses."""
    for record in _records:
        record.setdefault("curves", []).append({"panel": panel, "label": label, "seeds": seeds})


def verdict(what, value, unit, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:.4g}" if at_most is None else f"at most {at_most:.4g}"
    shown = value if isinstance(value, int) else f"{value:.2f}"
    note(f"{what}: {shown}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})")
    return met


def is_slower(ratio):
    """A speed-up that is shown as 1.00x is a tie."""
    return round(ratio, 2) < 1


def speed(workload, peer, ratio, target=None):
    """Shardstep's speed over a peer's, which also goes into the summary and the chart."""
    what = f"{workload}, speed over {peer}"
    if target is None:
        note(f"{what}: {ratio:.2f}x")
    else:
        verdict(what, ratio, "x", target)
    _keep("speeds", workload=workload, peer=peer, ratio=ratio, target=target)
