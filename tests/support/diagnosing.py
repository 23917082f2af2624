"""The diagnosis without its guard, which would hide a rule's error from a test."""

from stallwatch_server.diagnosis import engine


def diagnose(*arguments):
    diagnosis = engine.diagnose(*arguments)
    for _, error in diagnosis.errors:
        raise error
    return diagnosis
