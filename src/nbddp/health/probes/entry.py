"""The one function that a check calls on a rank. The notebook must be able to name it without importing torch."""

from nbddp.health.requests import Request


def perform(request: Request, rank: int, device: str) -> object:
    from nbddp.health.probes.dispatch import answer

    return answer(request, rank, device)
