"""How a process is configured: its flags, its environment variables and its logging."""

from .classes import (
    ALL_SETTINGS,
    DEFAULT_ENDPOINT,
    EngineSettings,
    FrontendSettings,
    HttpSettings,
    ServerSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
    bad_value,
    several,
)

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
    "several",
]
