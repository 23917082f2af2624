"""The parts of ``stallwatch run``."""
