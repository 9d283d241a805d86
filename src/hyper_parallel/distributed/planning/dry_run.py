"""What the checks share that try an axis on a model's proxy model."""

from collections.abc import Iterator
from contextlib import contextmanager

from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis import Behaviour, ProxyModel, measure_behaviour
from hyper_parallel.platform import get_platform


class MismatchError(Exception):
    """The message completes "... does not work on this model, because"."""


@contextmanager
def refusing(setting: str, proxy: ProxyModel, way_out: str) -> Iterator[None]:
    """Turns a mismatch into the user's error."""
    try:
        yield
    except MismatchError as mismatch:
        architecture = type(proxy.stock).__name__
        raise ConfigError(f"{setting} does not work on {architecture}, because {mismatch}. Use {way_out}.") from None


@contextmanager
def failure_means(meaning: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # the model's own code, run in a way that it was not written for
        raise MismatchError(f"{meaning} ({type(error).__name__}: {error})") from None


def behaviour_of_divisible_loss(proxy: ProxyModel) -> Behaviour:
    """For an axis on which no rank sees the whole of a forward, so that the model's own loss cannot run."""
    with failure_means("it cannot be tried without its weights"):
        behaviour = measure_behaviour(proxy.model, get_platform("cpu"))
    if behaviour.has_balance_loss and behaviour.routers is None:
        raise MismatchError("its routers' balance loss (output_router_logits turns it on) is not the usual one")
    if not behaviour.loss_is_cross_entropy:
        raise MismatchError("its loss has terms of its own")
    return behaviour
