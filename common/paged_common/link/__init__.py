"""The link between a frontend and a worker: its sockets, its messages and their encoding."""
