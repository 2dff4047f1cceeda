"""Keep each tool's latest result in a JSON file, and draw them beside it: KL against time, and against size."""

import json


def record(path, tool, result):
    results = (json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}) | {tool: result}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in results.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    draw(results, path.with_suffix(".svg"))


def draw(results, path):
    """A result with a `note` was not measured whole, and is drawn hollow."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_time, by_size = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for tool, own in results.items():
        colour = "#0b62a4" if tool.startswith("int") else "#777777"
        name = f"quantkit {tool}" if tool.startswith("int") else f"llama.cpp {tool}" if tool[0] == "Q" else tool
        for axes, x in ((by_time, own["seconds"]), (by_size, own["bits_per_weight"])):
            point = x, own["kl"]["mean"]
            axes.plot(*point, "o", color=colour, markerfacecolor="white" if "note" in own else colour)
            label = f"{name} ({own['bits_per_weight']:.2f} bits)" if axes is by_time else name
            axes.annotate(
                label, point, (6, 1 if "note" in own else -5), textcoords="offset points", fontsize=8, color=colour
            )
    by_time.set(xscale="log", yscale="log", xlabel="Seconds to quantize", ylabel="KL to the original (lower is better)")
    by_size.set(xlabel="Bits per weight")
    by_time.set_yticks(ticks := [0.03, 0.05, 0.1, 0.2, 0.3], map(str, ticks))
    by_time.tick_params(axis="y", which="minor", labelleft=False)
    for axes in (by_time, by_size):
        low, high = axes.get_xlim()
        axes.set_xlim(low, high * (4.5 if axes is by_time else 1.15))  # room for the labels
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantkit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
