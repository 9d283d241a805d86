"""The device that `--device` names."""

from hyper_parallel.auto_parallel.device import Device, load_device


def find_device(name: str, ranks: int) -> Device:
    """As `load_device`, and `local` measures this machine for that many ranks."""
    if name.lower() != "local":
        return load_device(name)
    from hyper_parallel.auto_parallel.local_device import measure_local  # which imports torch

    return measure_local(ranks)
