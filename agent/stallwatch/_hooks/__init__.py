"""One module per framework, imported when the job imports that framework."""
