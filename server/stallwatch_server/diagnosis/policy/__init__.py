"""Chooses among hypotheses, and alone decides certainty, severity and when recovery may act."""
