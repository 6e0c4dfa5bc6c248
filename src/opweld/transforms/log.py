"""The record of rewrites that a user may want to know about."""

import logging
from dataclasses import dataclass

from opweld.ir.source import Source

logger = logging.getLogger("opweld")


@dataclass(frozen=True)
class Rewrite:
    name: str
    source: Source | None


class RewriteLog(list[Rewrite]):
    def note(self, name: str, source: Source | None) -> None:
        logger.debug("%s at %s", name, source)
        self.append(Rewrite(name, source))
