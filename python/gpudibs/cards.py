"""The pool's GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from . import program
from .program import Pool


@dataclass(frozen=True)
class Gpu:
    """One card. A figure that its driver does not give is `None`."""

    host: str
    index: int
    name: str | None
    #: `nvidia` or `amd`.
    vendor: str
    free: bool
    #: Such as `free`, `job`, `preemptible` or `outside`.
    state: str
    memory_total_mb: int | None
    memory_free_mb: int | None
    #: All that `gpudibs gpus --json` says of it.
    info: dict[str, Any] = field(repr=False, compare=False)


def gpus(*, pool: Pool = None, cached: bool = False) -> list[Gpu]:
    """The cards of every host that answers. With `cached`, no host is asked."""
    hosts = program.run(pool, ["gpus", *(["--cached"] if cached else [])]).json()["hosts"]
    for host in hosts:
        if host["error"]:
            program.log.warning("%s: %s", host["host"], host["error"])
    fields = ("index", "name", "vendor", "free", "state", "memory_total_mb", "memory_free_mb")
    return [
        Gpu(host=host["host"], info=card, **{name: card[name] for name in fields})
        for host in hosts
        for card in host["gpus"]
    ]
