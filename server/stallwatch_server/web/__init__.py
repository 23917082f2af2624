"""The web page: static files, and the two views of the API that they poll."""
