"""The state of a job, rebuilt from its reports."""
