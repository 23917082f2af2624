"""One file for each kind of incident, named as its page in ``docs/kinds/``."""
