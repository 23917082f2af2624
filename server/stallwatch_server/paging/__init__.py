"""Who hears of an incident, and getting the message there. One module per receiver."""
