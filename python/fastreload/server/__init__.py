"""The routes, the metrics, idling and turns, in the API server's process."""
