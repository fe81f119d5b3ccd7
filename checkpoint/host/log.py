"""Log to the `ckptscope` logger, without making a short command pay for importing `logging`."""

import sys

DEBUG, INFO, WARNING = 10, 20, 30


def log(level: int, message: str, *arguments: object) -> None:
    """Log a message, unless the program has no handler that could want it."""
    if "logging" in sys.modules:
        import logging

        if (logger := logging.getLogger("ckptscope")).hasHandlers():
            logger.log(level, message, *arguments, stacklevel=2)
