"""What outlives the server: jobs, incidents, silences and the outbox."""
