"""Alembic's scripts. A new one also changes ``schema``, and its ``REVISION``."""
