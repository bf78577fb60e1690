"""The routes and the metrics, in the API server's process."""
