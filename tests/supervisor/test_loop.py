"""The supervisor's loop, on a made-up clock with made-up ranks."""

import asyncio
import functools

from hypothesis import given, settings
from hypothesis import strategies as st

import fakes
from fakes import push
from nbddp.errors import CheckpointError, LaunchError, RankDiedError, RankError, Stopped, UsageError
from nbddp.protocol import client as c
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor.loop import ClusterState

PULL = c.PullValues(("x",))


def story(test):
    """Its first argument is a fake world."""

    def run():
        fakes.play(test)

    run.__name__ = test.__name__
    return run


async def stick(client, seconds):
    """Leave rank 1 in a cell that two presses of Stop could not end."""
    run = client.begin({"s": seconds, "deaf_s": seconds}, ranks=[1])
    for _ in range(2):
        await asyncio.sleep(2)
        client.ask(c.StopRun(run))
    assert isinstance((await client.outcome(run)).error, Stopped)


async def pulled(client, rank):
    outcome = await client.do(PULL, [rank])
    assert outcome.error is None
    return bytes(outcome.value[0].data)


@story
async def test_what_is_refused_while_a_rank_is_stuck_leaves_no_trace_and_the_others_can_be_read(world):
    client = await world.start()
    await client.do(push(b"old"))
    await stick(client, 60)
    for order in (push(b"new"), {}, c.Copy(("x",), 0, (1,)), PULL):
        assert "Nothing was run" in str((await client.do(order)).error)
    assert await pulled(client, 2) == b"old"
    await asyncio.sleep(60)
    assert (await client.do({})).error is None
    assert [await pulled(client, rank) for rank in range(3)] == [b"old"] * 3


@story
async def test_points_stay_with_their_run_after_it_has_failed_and_its_text_goes_to_the_next(world):
    client = await world.start()
    first = client.begin({"s": 10})
    await asyncio.sleep(1)
    world.kill(1)
    assert isinstance((await client.outcome(first)).error, RankDiedError)
    second = client.begin({})
    assert (await client.outcome(second)).error is None
    for reader in (client, world.attach(drives=False)):
        assert reader.points[first][0] == [(step, int(first)) for step in range(101)]
        assert reader.points[second][0] == [(0, int(second))]
    assert client.lines[second].count("done") == 2


@story
async def test_stop_in_a_push_says_whether_the_ranks_have_the_values(world):
    client = await world.start()
    world.slow_work_s[p.Commit] = 30
    run = client.begin(push(b"new"))
    await asyncio.sleep(1)
    client.ask(c.StopRun(run))
    error = (await client.outcome(run, within_s=5)).error
    assert isinstance(error, Stopped) and "every rank has the values" in str(error)
    assert await pulled(client, 1) == b"new"


@story
async def test_survivors_can_be_read_with_no_replacement_no_store_and_no_word_of_a_death(world):
    client = await world.start()
    await client.do(push(b"mine"))
    world.can_replace = False
    world.kill(1)
    await asyncio.sleep(1)
    assert await pulled(client, 0) == b"mine"
    assert "between cells" in str((await client.do({})).error)
    assert "No fresh rank could take the place of rank 1" in str((await client.do({})).error)
    assert await pulled(client, 0) == b"mine"
    world.launchers[0].tell(m.Exited(m.STORE, -9, ""))
    await asyncio.sleep(1)
    error = (await client.do({})).error
    assert "%ddp_pull what you need" in str(error) and error.__notes__ == ["The supervisor's log: the.log"]
    assert await pulled(client, 2) == b"mine"


@story
async def test_a_restart_that_fails_or_is_stopped_leaves_the_ranks_and_their_run(world):
    client = await world.start()
    training = client.begin({"s": 30})
    error = (await client.do(world.start_order(device="cuda"))).error
    assert isinstance(error, LaunchError) and "unchanged" in str(error)
    client.ask(c.StopRun(restart := client.begin(world.start_order(nprocs=2))))
    assert "unchanged" in str((await client.outcome(restart)).error)
    world.can_launch = False
    assert "unchanged" in str((await client.do(world.start_order(nprocs=2))).error)
    assert (await client.outcome(training)).error is None
    assert [len(launcher.ranks) for launcher in world.launchers] == [3, 0]


@story
async def test_the_latest_notebook_drives_and_a_terminal_only_watches(world):
    first = await world.start()
    terminal = world.attach(drives=False)
    run = first.begin({"s": 5})
    await asyncio.sleep(1)
    second = world.attach()
    assert "Another notebook" in first.dismissal and (second.attached.current, second.attached.is_unseen) == (run, True)
    first.ask(c.StopRun(run))
    assert isinstance(terminal.ask(c.StopRun(run)).error, UsageError)
    assert (await second.outcome(run)).error is None
    assert terminal.points[run] == second.points[run] and run not in first.outcomes


@story
async def test_a_run_is_unseen_until_a_notebook_has_shown_its_end(world):
    client = await world.start()
    run = client.begin({"s": 1, "raises": [2]})
    client.vanish()
    await asyncio.sleep(60)
    world.attach(drives=False).vanish()
    back = world.attach()
    assert back.attached.is_unseen and isinstance(back.outcomes[run].error, RankError)
    assert back.ask(c.GetFirstToRaise()).value == 2
    back.ask(c.Seen(run))
    assert not world.attach().attached.is_unseen


@story
async def test_the_lease_counts_only_time_with_no_run_and_no_client(world):
    client = await world.start(idle=100)
    await asyncio.sleep(200)
    client.begin({"s": 200})
    client.vanish()
    await asyncio.sleep(290)
    world.attach(drives=False).vanish()
    await asyncio.sleep(90)
    assert (world.supervisor.state, world.saves) == (ClusterState.READY, 0)
    await asyncio.sleep(30)
    assert (world.supervisor.state, world.saves) == (ClusterState.ENDED, 1)
    assert world.lease.epitaph.endswith("Saved.") and not world.launchers[0].ranks


@story
async def test_a_prompt_waits_for_the_next_notebook_and_counts_as_idle(world):
    client = await world.start(idle=360)
    run = client.begin({"asks": True})
    client.vanish()
    await asyncio.sleep(300)
    back = world.attach()
    back.ask(c.AnswerPrompt(run, back.moments[run].question, "yes"))
    assert (await back.outcome(run)).error is None and world.rank(2).variables["answer"] == "yes"
    back.begin({"asks": True})
    back.vanish()
    await asyncio.sleep(400)
    assert (world.supervisor.state, world.saves) == (ClusterState.ENDED, 1)


@story
async def test_it_stays_if_saving_fails_or_a_notebook_comes_meanwhile(world):
    (await world.start(idle=100)).vanish()
    world.save_error = CheckpointError("The disk is full.")
    await asyncio.sleep(220)
    back = world.attach()
    assert world.saves == 2 and "The disk is full" in back.attached.remark
    back.vanish()
    world.save_error = None
    await asyncio.sleep(104)
    assert world.supervisor.state is ClusterState.SAVING
    back = world.attach()
    assert "is saving" in str((await back.do({})).error)
    await asyncio.sleep(10)
    assert (await back.do({})).error is None


@story
async def test_a_notebook_that_comes_and_goes_during_the_save_renews_the_lease(world):
    (await world.start(idle=100)).vanish()
    await asyncio.sleep(103)
    assert world.supervisor.state is ClusterState.SAVING
    world.attach().vanish()
    await asyncio.sleep(50)
    assert (world.supervisor.state, world.saves) == (ClusterState.READY, 1)


@story
async def test_a_shutdown_during_the_start_leaves_nothing(world):
    client = world.attach()
    start = client.begin(world.start_order())
    await asyncio.sleep(0.2)
    assert (await client.do(c.Shutdown())).ends_supervisor
    assert isinstance(client.outcomes[start].error, Stopped) and not world.launchers[0].ranks


RANK = st.integers(0, 2)
SOME_RANKS = st.sets(RANK, min_size=1).map(sorted)
PLAN = st.fixed_dictionaries(
    {"s": st.sampled_from([0, 0.5, 4]), "raises": st.lists(RANK, max_size=2), "deaf_s": st.sampled_from([0, 0, 4])}
)
ACTION = st.one_of(
    st.tuples(st.just("run"), PLAN, SOME_RANKS),
    st.tuples(st.sampled_from(["push", "pull", "replace"]), SOME_RANKS),
    st.tuples(st.just("kill"), RANK),
    st.tuples(st.sampled_from(["stop", "vanish", "take over", "status"])),
)
PAUSE_S = st.sampled_from([0, 0.0015, 0.003, 0.05, 0.4, 2])


async def interleave(steps, world):
    client = await world.start()
    clients, runs, pushes = [client], [], {}
    for (action, *arguments), pause_s in steps:
        match action:
            case "run":
                runs.append(client.begin(*arguments))
            case "push":
                runs.append(client.begin(push(value := str(len(runs)).encode(), *arguments), *arguments))
                pushes[runs[-1]] = value
            case "pull":
                runs.append(client.begin(PULL, *arguments))
            case "replace":
                runs.append(client.begin(c.Replace(tuple(*arguments))))
            case "kill":
                world.kill(*arguments)
            case "stop":
                client.ask(c.StopRun(world.supervisor.work.id if world.supervisor.work else "none"))
            case "status":
                client.ask(c.GetStatus())
            case "vanish":
                client.vanish()
        await asyncio.sleep(pause_s)
        if action in ("vanish", "take over"):
            clients.append(client := world.attach())
    await asyncio.sleep(20)
    assert world.supervisor.work is None, "every run ends"

    outcomes = {run: outcome for each in clients for run, outcome in each.outcomes.items()}
    replies = [reply for each in clients for reply in each.replies.values()]
    assert not [x.error for x in [*outcomes.values(), *replies] if "supervisor failed" in str(x.error)]
    held = [rank.variables.get("x") for rank in map(world.rank, range(3)) if rank]
    for run, value in pushes.items():
        if run in outcomes and isinstance(outcomes[run].error, UsageError | RankDiedError):
            assert value not in held, "a push that is refused changes no rank"
    for number in filter(world.rank, range(3)):
        if world.rank(number).spec.incarnation == 0:
            assert await pulled(client, number) == world.rank(number).variables.get("x", b"")

    first = await client.do({})
    assert first.error is None or isinstance(first.error, RankDiedError), "a death costs one cell"
    assert first.error is None or (await client.do({})).error is None
    for reader in (client, world.attach(drives=False)):
        for cell, counts in world.logged.items():
            expected = {rank: [(step, cell) for step in range(count)] for rank, count in counts.items()}
            assert reader.points[str(cell)] == expected, "no point is lost, doubled, or in another run"


@settings(max_examples=300)
@given(st.lists(st.tuples(ACTION, PAUSE_S), min_size=3, max_size=14))
def test_any_order_of_runs_pushes_stops_deaths_and_disconnections(steps):
    fakes.play(functools.partial(interleave, steps))
