"""One module per command, each with a typer ``app``, imported only when it is called."""
