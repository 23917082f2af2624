"""Who hears of an incident, and getting the message there."""
