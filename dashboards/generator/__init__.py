"""Writes the Grafana dashboards: ``python -m dashboards.generator``."""
