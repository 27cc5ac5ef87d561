"""A run's speeds as one SVG picture."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from bench import comparisons
from bench.comparisons import Ratio, Sweep
from bench.results import CaseResult
from bench.spec import CPU, TRANSFER
from bench.tables import hardware

_AHEAD, _BEHIND, _FAINT = "#0072b2", "#d55e00", "#666666"
# In inches: the page, a bar, a panel's title and axis, and a sweep's plot.
_WIDTH, _BAR, _FRAME, _PLOT = 10, 0.2, 0.9, 2.2
_HEADING_CHARACTERS = 120
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "svg.fonttype": "none",  # text stays text, which can be searched
    "svg.hashsalt": "gpugnok",  # the same results give the same file
}


def as_svg(document: Mapping[str, Any]) -> str:
    """`document` is what `--json` writes."""
    with rc_context(_STYLE), io.StringIO() as text:
        draw(document).savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()


def draw(document: Mapping[str, Any]) -> Figure:
    cases = [CaseResult.from_json(case) for case in document["cases"]]
    devices, peers = list(comparisons.against_host(cases)), list(comparisons.against_peers(cases))
    sweeps = comparisons.sweeps(cases)
    heights = [_BAR * len(ratios) or _BAR for ratios in (devices, peers)]
    heights += [_PLOT if sweep.points else _BAR for sweep in sweeps]
    figure = Figure((_WIDTH, sum(heights) + _FRAME * len(heights)), layout="constrained")
    figure.suptitle(_heading(document), x=0.01, horizontalalignment="left", color=_FAINT)
    first, second, *others = figure.subplots(len(heights), height_ratios=heights)

    emulated = "an emulated run shows no speed" if document["emulated"] else None
    labels = [f"{ratio.case}: {ratio.ours}" for ratio in devices]
    _bars(first, "GPU against CPU", devices, labels, emulated or _why_no_device(cases))
    labels = [f"{r.case}: {r.other}" + f" ({r.ours})" * (r.ours != CPU) for r in peers]
    _bars(second, "gpugnok against each peer", peers, labels, emulated or "no peer was timed")
    for axes, sweep in zip(others, sweeps, strict=True):
        _curves(axes, sweep)
    return figure


def _heading(document: Mapping[str, Any]) -> str:
    lines = [f"{hardware(document['machine'])}; {document['began'][:10]}", *document["cautions"]]
    if not document["complete"]:
        lines.append("The run was cut short.")
    return "\n".join(textwrap.fill(line, _HEADING_CHARACTERS) for line in lines)


def _why_no_device(cases: Sequence[CaseResult]) -> str:
    ours = (e for case in cases for e in case.entries if (e.role, e.side) == ("ours", "device"))
    return next((entry.reason for entry in ours if entry.reason), "no case was timed on both")


def _bars(
    axes: Axes, title: str, ratios: Sequence[Ratio], labels: Sequence[str], absent: str
) -> None:
    """Each begins at equal speed, so a loss points left, and is as long as a win of its size."""
    axes.set_title(title)
    if not ratios:
        _remark(axes, f"not measured ({absent})")
        return
    speeds, places = [ratio.speed for ratio in ratios], range(len(ratios))
    colours = [_AHEAD if speed >= 1 else _BEHIND for speed in speeds]
    axes.barh(places, [speed - 1 for speed in speeds], left=1, color=colours)
    for place, speed in enumerate(speeds):
        text = f"{speed:,.0f} ×" if speed >= 10 else f"{speed:.2f} ×"
        corner = (max(speed, 1), place)
        axes.annotate(text, corner, (3, 0), textcoords="offset points", verticalalignment="center")
    axes.axvline(1, color=_FAINT, linewidth=0.8)
    axes.set_yticks(places, labels)
    axes.set(xscale="log", xlim=(min(*speeds, 1) / 1.3, max(*speeds, 2) * 1.6))
    axes.set(ylim=(len(ratios) - 0.5, -0.5), xlabel="speed: the other's median time over ours")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda speed, _: f"{speed:g} ×"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _curves(axes: Axes, sweep: Sweep) -> None:
    if not sweep.points:
        axes.set_title(f"Sweep of {sweep.job}")
        _remark(axes, sweep.finding)
        return
    rows, host, device = zip(*sweep.points, strict=True)
    axes.loglog(rows, host, "s--", color=_BEHIND, label=CPU)
    axes.loglog(rows, device, "o-", color=_AHEAD, label=TRANSFER)
    if sweep.wins_from is not None:
        axes.axvspan(sweep.wins_from, rows[-1], color=_AHEAD, alpha=0.08)
    axes.set(title=f"Sweep of {sweep.job}\n{sweep.finding}", xlabel="rows")
    for axis, unit in ((axes.xaxis, ""), (axes.yaxis, "s")):
        axis.set_major_formatter(EngFormatter(unit))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(frameon=False)


def _remark(axes: Axes, text: str) -> None:
    axes.set_axis_off()
    axes.text(0, 0.5, text, color=_FAINT, transform=axes.transAxes, wrap=True)
