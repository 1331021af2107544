"""This package carries out the scheduler's plans on a device."""
