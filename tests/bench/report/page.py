"""Turns the benchmarks' records into the marked parts of docs/performance.md."""

import re


def rewrite(page, sections):
    """Replaces what is between each section's marks. Also returns the names that have none."""
    unmarked = []
    for name, text in sections.items():
        mark = f"<!-- bench {name} -->"
        before, found, rest = page.partition(mark)
        old, end, after = rest.partition("<!-- end -->")
        if not found:
            unmarked.append(name)
        elif not end or re.search(r"<!-- bench \S+ -->", old):
            raise ValueError(f"{mark} has no <!-- end --> of its own")
        else:
            page = f"{before}{mark}\n{text}\n{end}{after}"
    return page, unmarked


def section(record):
    text, last_was_note = "", False
    for block in record["blocks"]:
        is_note = "note" in block
        text += "\n" if is_note and last_was_note else "\n\n"
        if "table" in block:
            text += _table(*block["table"])
        else:
            text += f"- {block['note']}" if is_note else f"{block['text'].removesuffix('.')}."
        last_was_note = is_note
    return text.lstrip()


def summary(records, missing):
    rows = [_summary_row(**speed) for record in records for speed in record["speeds"]]
    header = ("Workload", "Peer", "Target", "Shardstep's speed over the peer", "Met")
    machines = "; ".join(sorted({record["machine"] for record in records}))
    not_run = f" Not run: {', '.join(missing)}." if missing else ""
    return f"{_table(header, *rows)}\n\nMeasured on {machines}.{not_run}"


def _summary_row(workload, peer, ratio, target):
    measured = f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, slower**"
    if target is None:
        return workload, peer, "", measured, ""
    return workload, peer, f"{target:g}x", measured, "yes" if ratio >= target else "**no**"


def _table(header, *rows):
    header, *rows = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *rows])
