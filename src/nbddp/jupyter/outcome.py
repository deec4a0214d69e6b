"""How the last run ended, for ``%ddp_status``. Its own cell may have been cleared, or cut off by a reload."""

import math

from nbddp.charts.look import Look
from nbddp.client.run import FollowedRun
from nbddp.client.textview import summaries
from nbddp.jupyter.slot import Slot


def show_outcome(which: str, run: FollowedRun, has_pictures: bool) -> None:
    if not run.is_done():
        print(f"{run.header.label} is in progress.")
        return
    how = "failed" if run.has_failed else "ended" if run.ending else "finished"
    print(f"{which}, {run.header.label}, has {how}.", *filter(None, [run.ending]), sep="\n")
    if not has_pictures:
        print(*summaries(run), sep="\n")
    elif run.metrics.entries():
        from nbddp.jupyter import painter, pictures

        charts = painter.Painter(run.metrics)
        charts.finish(Look(), within_s=math.inf)
        Slot().show(*pictures.output_of(list(charts.pictures.values())))
        for warning in run.metrics.warnings_after(painter.MOST_PANELS):
            print(warning)
