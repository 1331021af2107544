"""How a process is configured: its flags, its environment variables and its logging.

Every setting is declared once, as a field of one of these classes. It is then a flag, a `PAGED_*` variable and a line
of `.env`, in that order of precedence. A field's description is the flag's help text, and `--help` leaves out the rare
fields that have none. Building any of these classes raises `SetupError` for a bad value.
"""

from .base import Settings, bad_value, flag_of
from .http import HttpSettings
from .model import ServerSettings
from .roles import ALL_SETTINGS, DEFAULT_ENDPOINT, EngineSettings, FrontendSettings, ServeSettings, WorkerSettings
from .values import several

__all__ = [
    "ALL_SETTINGS",
    "DEFAULT_ENDPOINT",
    "EngineSettings",
    "FrontendSettings",
    "HttpSettings",
    "ServeSettings",
    "ServerSettings",
    "Settings",
    "WorkerSettings",
    "bad_value",
    "flag_of",
    "several",
]
