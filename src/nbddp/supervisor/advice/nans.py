"""The error of ``--stop-on-nan``. A pure function of the ranks' reports."""

from collections.abc import Mapping
from typing import get_args

from nbddp.errors import RankError
from nbddp.protocol.evidence import NanFinding, NanReport
from nbddp.supervisor.reports import by_ranks
from nbddp.wording import name_ranks

_EARLIEST_FIRST = get_args(NanFinding)
_MOST_CAUSES = 3


def stopped_on_nan(reports: Mapping[int, NanReport]) -> RankError:
    """Its ``ranks`` are those on which it began. A collective has brought it to the others."""

    def lateness(report: NanReport) -> tuple[int, ...]:
        part, is_a_guess = _EARLIEST_FIRST.index(report.finding), not report.is_located
        return report.finding == "none", report.step, part, is_a_guess, report.sound_reductions if is_a_guess else 0

    earliest = min(map(lateness, reports.values()))
    first = {rank: report for rank, report in sorted(reports.items()) if lateness(report) == earliest}
    rank, report = next(iter(first.items()))
    causes = list(by_ranks({rank: report.text for rank, report in first.items()}).items())
    lines = [f"--stop-on-nan: step {report.step:,} has a NaN or an infinity, which began on {name_ranks(first)}."]
    lines += [f"  {name_ranks(ranks)}: {text}" for text, ranks in causes[:_MOST_CAUSES]]
    if not all(each.has_finite_weights for each in reports.values()):
        lines.append(
            "The weights were not finite before this step. Either they began so, or an update overflowed though its "
            "gradients were finite, as Adam's does in float16. Load good ones before you train on."
        )
    elif all(each.has_kept_buffers for each in reports.values()):
        lines.append("The update was not made: weights, buffers and optimizer are as after the last good step.")
    else:
        lines.append("The update was not made. Buffers could not be put back, as no call of a module was seen.")
    batch = f"The model's input is in `nan_batch`: %ddp_pull nan_batch --rank {rank}. " if report.has_batch else ""
    lines.append(f"{batch}To look around there: %ddp_debug")
    return RankError("\n".join(lines), first)
