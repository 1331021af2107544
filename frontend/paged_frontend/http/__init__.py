"""What all routes share: connections, the gate in front of the routes, body checks, errors and event streams."""
