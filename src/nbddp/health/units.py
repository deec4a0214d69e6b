"""How speeds are written."""

from nbddp.wording import size


def flops(flop_per_s: float) -> str:
    unit, scale = ("TFLOP/s", 1e12) if flop_per_s >= 1e12 else ("GFLOP/s", 1e9)
    return f"{flop_per_s / scale:.3g} {unit}" if flop_per_s < 999 * scale else f"{flop_per_s / scale:,.0f} {unit}"


def bandwidth(bytes_per_s: float) -> str:
    return f"{size(float(f'{bytes_per_s:.3g}'))}/s"


def latency(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"
