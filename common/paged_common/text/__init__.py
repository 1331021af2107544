"""Text from outside: turning it into tokens, and parsing it as JSON."""
