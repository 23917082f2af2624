"""Mistakes that a user can mend."""


class UserError(Exception):
    """Shown as one message, without a traceback. Say what is wrong, then what to do."""
