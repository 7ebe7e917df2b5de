"""Keep the tracebacks of expected errors out of a run's log."""

import logging

from weightprint.errors import WeightprintError


def drop_traceback(record: logging.LogRecord) -> bool:
    """A log filter. A `WeightprintError` says all there is to say, and a traceback buries it."""
    if record.exc_info and isinstance(record.exc_info[1], WeightprintError):
        record.exc_info = None
    return True
