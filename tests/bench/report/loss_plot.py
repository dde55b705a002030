"""Validation loss against steps as an SVG: a line is a mean, and its band the seeds' range."""

import matplotlib as mpl
from matplotlib.figure import Figure


def plot(curves, path):
    """`curves` are the blocks that report.curves() has kept."""
    panels = list(dict.fromkeys(each["panel"] for each in curves))
    figure = Figure((4.5 * len(panels), 3.8), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), sharey=True), strict=True):
        for number, each in enumerate(c for c in curves if c["panel"] == panel):
            by_seed = [dict(points) for points in each["seeds"]]
            steps = sorted(set.intersection(*map(set, by_seed)))
            losses = [[seed[step] for seed in by_seed] for step in steps]
            means = [sum(row) / len(row) for row in losses]
            (line,) = axes.plot(
                steps, means, ("-", "--", "-.", ":")[number % 4], label=each["label"]
            )
            axes.fill_between(
                steps, [*map(min, losses)], [*map(max, losses)], color=line.get_color(), alpha=0.15
            )
        axes.set(title=panel, xlabel="Steps of each worker")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.axes[0].set_ylabel("Validation loss, nats a byte (lower is better)")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardstep"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
