"""The request fields that several APIs spell alike."""
