"""A request while it runs: its choices, the tokens that they have gained, and the events that routes read."""
