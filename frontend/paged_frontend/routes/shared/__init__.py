"""Holds the request fields that several APIs spell alike."""
