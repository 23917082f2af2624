"""How the server is started: for a cluster, or beside one job."""
