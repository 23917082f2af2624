"""From a job's last reports to findings, as a pure function."""
