"""What all routes share: the connection and the gate in front of them, body checks, error shapes and event streams."""
