"""What is done for each order that a running cluster takes."""

from typing import Any, assert_never

from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.supervisor import copying, transfers
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.runs.run import Run

Order = p.Execute | p.Call | p.Debug | p.MeasureMemory | c.PushValues | c.PullValues | c.Copy | c.Replace


async def carry_out(order: Order, run: Run, driver: Driver) -> Any:
    match order:
        case p.Execute() | p.Debug():
            await driver.run_code(run, order, run.ranks)
        case p.Call():
            return list((await driver.run_code(run, order, run.ranks)).values())
        case p.MeasureMemory():
            return list((await driver.read(run, dict.fromkeys(run.ranks, order))).values())
        case c.PushValues():
            await transfers.push(run, driver, order.work)
        case c.PullValues():
            return await transfers.fetch(run, driver, order.names, run.ranks, len(driver.ranks.all))
        case c.Copy():
            await copying.copy(run, driver, order.names, order.source, order.targets)
        case c.Replace():
            await driver.replace(run, order.ranks)
        case _:
            assert_never(order)
    return None
