"""The weight of the decoupling losses, which both objectives share."""

from collections.abc import Callable

Alpha = Callable[[float], float]


def linear_alpha(start: float, end: float, epochs: float) -> Alpha:
    """Return a decoupling weight that moves from ``start`` to ``end`` over ``epochs``, then stays.

    The paper uses ``linear_alpha(2, 1, 50)`` on GTSRB.
    """
    return lambda epoch: start + (end - start) * min(epoch / epochs, 1)
