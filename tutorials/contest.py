"""Times several ways of doing one thing, and plots them."""

from collections.abc import Callable

import matplotlib.pyplot as plt

import jaxhpc


def contest(title: str, contenders: dict[str, Callable[[], object]], repeats: int = 5) -> None:
    timings = {name: jaxhpc.measure(call, repeats=repeats) for name, call in contenders.items()}
    milliseconds = [timing.steady * 1e3 for timing in timings.values()]
    figure, ax = plt.subplots(figsize=(7.5, 1.5 + 0.35 * len(timings)), layout="constrained")
    colours = ["tab:blue" if "ops." in name else "tab:gray" for name in timings]
    bars = ax.barh(list(timings), milliseconds, color=colours, log=True)
    ax.bar_label(bars, [f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms" for ms in milliseconds], padding=4)
    ax.set(xlabel="ms a warm call, on a log scale", xlim=(min(milliseconds) / 3, max(milliseconds) * 8))
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.invert_yaxis()
    hardware = " and ".join(sorted({timing.hardware for timing in timings.values()}))
    figure.suptitle(f"{title}\non {hardware}", fontsize=10)
    plt.show()
