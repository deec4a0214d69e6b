"""Finding a kept cluster by its name, and the place for a new cluster's supervisor."""

import contextlib
from collections.abc import Iterator

from nbddp.errors import LaunchError, UsageError
from nbddp.launch import kept, versions
from nbddp.launch.options import Options, checked_name
from nbddp.launch.remote.login import is_here
from nbddp.launch.supervisors.here import Here
from nbddp.launch.supervisors.link import SupervisorLink, SupervisorPlace
from nbddp.launch.supervisors.over_ssh import OverSsh


def route_for(options: Options) -> kept.SshRoute | None:
    """A kept cluster's supervisor runs on its first host, so that this machine may sleep."""
    if options.keep and options.hosts and not is_here(options.hosts[0][0]):
        return kept.SshRoute(options.hosts[0][0], options.setup, options.python)
    return None


def place_for(options: Options) -> SupervisorPlace:
    route = route_for(options)
    return OverSsh(options.keep, route, options.timeout) if route and options.keep else Here(options.keep)


def find(name: str, route: kept.SshRoute | None = None, timeout_s: float = Options.timeout) -> SupervisorPlace:
    """Where it is, or was last. ``route`` is tried if none is known."""
    here = Here(checked_name(name))
    record, known = here.record(), kept.read_route(name)
    if (record and record.is_running and record.host == here.host) or not (route := known or route):
        return here
    try:
        return OverSsh(name, route, timeout_s)
    except LaunchError as error:
        if known:
            error.add_note(f"{name} was started there. If that host is gone for good: nbddp shutdown {name} --forget")
        raise


@contextlib.contextmanager
def closed_on_failure(place: SupervisorPlace) -> Iterator[SupervisorPlace]:
    try:
        yield place
    except BaseException:
        place.close()
        raise


@contextlib.contextmanager
def running(name: str) -> Iterator[tuple[SupervisorPlace, kept.KeptRecord]]:
    with closed_on_failure(find(name)) as place:
        if not (record := place.record()):
            raise unknown(name)
        if not record.is_running:
            raise UsageError(f"The kept cluster {name} is no longer running. {record.how_it_ended()}")
        yield place, record


def refuse_taken(options: Options) -> None:
    """A restart must not attach to a cluster, nor end one, that this notebook does not drive."""
    with contextlib.closing(find(name := str(options.keep), route_for(options), options.timeout)) as place:
        if (record := place.record()) and record.is_running:
            raise UsageError(
                f"A kept cluster {name} is running, and this notebook is not attached to it. Nothing was changed. "
                f"Choose another name, or first:\n%ddp_attach {name}"
            )


def dial(place: SupervisorPlace, record: kept.KeptRecord) -> SupervisorLink:
    refuse_elsewhere(place, record)
    ours = versions.own()
    if differing := [name for name, version in ours.items() if record.versions.get(name) != version]:
        raise UsageError(
            f"The kept cluster {record.name} runs {', '.join(f'{n} {record.versions.get(n)}' for n in differing)}, and "
            f"this is {', '.join(f'{name} {ours[name]}' for name in differing)}. Nothing was changed. Attach with the "
            f"versions that it has: it was started by {record.python}. Or leave it idle: it then saves its models "
            f"and metrics, and `nbddp list` says when and where. To end it and lose them: nbddp shutdown {record.name}"
        )
    return place.dial(record)


def refuse_elsewhere(place: SupervisorPlace, record: kept.KeptRecord) -> None:
    if record.is_running and record.host != place.host:
        raise UsageError(
            f"The kept cluster {record.name} is on {record.host}, and this is {place.host}. Nothing was changed. "
            f"Log in there, with `ssh {record.host}`, and try again."
        )


def only_name(command: str) -> str:
    """For a command that was given none."""
    names = kept.names()
    if len(names) > 1:
        names = [name for name in names if (record := kept.read(name)) is None or record.is_running] or names
    if len(names) != 1:
        raise UsageError(
            f"Name one of the kept clusters, as in: {command} {names[0]}\n{listing()}" if names else listing()
        )
    return names[0]


def unknown(name: str) -> UsageError:
    return UsageError(f"No cluster is kept as {name}. {listing()}")


def listing() -> str:
    if names := kept.names():
        return f"The kept clusters: {', '.join(names)}"
    return "You have no kept cluster here. Start one with %ddp_init --keep NAME"
