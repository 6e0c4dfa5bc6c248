"""What a PopTorch script asks of the machine that it runs on."""

import logging

from opweld.ir.graph import reject

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "OFF": 60}


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    return 0


def setLogLevel(level: str | int) -> None:
    """Sets the level of the `opweld` logger, by PopTorch's name or by its number from 0."""
    levels = _LEVELS | dict(enumerate(_LEVELS.values()))
    if level not in levels:
        reject("setLogLevel", f"one of {', '.join(_LEVELS)}", repr(level))
    logging.getLogger("opweld").setLevel(levels[level])
