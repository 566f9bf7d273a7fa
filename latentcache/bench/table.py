"""The report as text, in the parts that become known one after another."""

from typing import Any

_MOST_WARNINGS = 8


def heading(report: dict[str, Any]) -> str:
    lines = [
        "{model} ({weights} weights) on {device} ({device_name}), torch {torch}".format(**report),
        "{}x{} JPEG files to {}x{}: ".format(*report["photo_size"], *report["bucket"])
        + f"{report['operations_per_image'] / 1e12:.3g} TFLOP an image in the stock module",
        f"Matrix products peak at {report['matmul_peak'] / 1e12:.3g} TFLOP/s in {report['matmul_precision']}",
        "",
        f"{'':16}{'precision':>10}{'batch':>7}{'images/s':>10}{'VAE alone':>11}{'warm-up':>9}{'peak memory':>13}"
        f"{'error':>12}{'of peak':>9}",
    ]
    return "\n".join(lines)


def row(result: dict[str, Any]) -> str:
    """A contender's figures, and under them its warnings."""
    lines = [f"{result['name']:16}{_figures(result)}"]
    lines += [f"    {warning:.500}" for warning in result["warnings"][:_MOST_WARNINGS]]
    if len(result["warnings"]) > _MOST_WARNINGS:
        lines.append("    and more, which --json lists")
    return "\n".join(lines)


def details(report: dict[str, Any]) -> str:
    """Our ratios, the races and the profile."""
    ours, *others = report["results"]
    if "failure" in ours:
        return ""
    lines = ["", f"latentcache took the {ours['path']} path. Its busiest stage: {ours['bottleneck']}."]
    for other in (other for other in others if "failure" not in other):
        whole, alone = (ours[rate] / other[rate] for rate in ("images_per_second", "encoder_images_per_second"))
        lines.append(f"Against the {other['name']}: {whole:.2f}x from files, {alone:.2f}x for the VAE alone.")
    if ours["races"]:
        lines += ["", "Winning kernels, and each entrant's milliseconds:"]
    for layer, race in ours["races"].items():
        times = ", ".join(f"{name} {time:.3g}" for name, time in race["milliseconds"].items())
        lines.append(f"{layer}: {race['winner']}{' (remembered)' if race['remembered'] else ''}")
        lines += [f"    {times}"] if times else []
        lines += [f"    {name} was left out: {error}" for name, error in race["errors"].items()]
    if "kernels" in ours:
        lines += ["", f"{'share':>6}{'ms':>10}{'calls':>7}  kernel"]
        lines += ["{share:6.1%}{milliseconds:10.2f}{calls:7}  {name:.90}".format(**row) for row in ours["kernels"]]
    return "\n".join(lines)


def _figures(result: dict[str, Any]) -> str:
    if "failure" in result:
        return f" {result['failure']}"
    memory = "unknown" if result["peak_memory"] is None else f"{result['peak_memory'] / 1e9:.2f} GB"
    error = "not finite" if result["error"] is None else f"{result['error']:.2%}"
    return (
        f"{result['precision']:>10}{result['batch_size']:7}{result['images_per_second']:10.2f}"
        f"{result['encoder_images_per_second']:11.2f}{result['warm_up_seconds']:7.0f} s{memory:>13}{error:>12}"
        f"{result['share_of_peak']:9.0%}"
    )
