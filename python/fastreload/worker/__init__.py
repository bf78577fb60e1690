"""Whether a rank's weights may serve, and all that changes them. It needs only torch."""
