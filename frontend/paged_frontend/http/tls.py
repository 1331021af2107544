"""Sets up HTTPS from the `--ssl-*` settings."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from paged_common.settings import HttpSettings
from paged_inference_engine.api import SetupError


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    """Returns None for plain HTTP. Half a set-up is an error, so that nothing is served in the clear by mistake."""
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs or settings.ssl_ciphers:
            raise SetupError("the other --ssl-* flags need --ssl-certfile")
        return None
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs, the authorities that sign the clients' certificates")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    key = f"its key in {settings.ssl_keyfile}" if settings.ssl_keyfile else "no --ssl-keyfile"
    with _naming(f"--ssl-certfile {settings.ssl_certfile} with {key}", "give a PEM certificate and the key to it"):
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password=_refuse_password)
    if settings.ssl_ca_certs:
        with _naming(f"--ssl-ca-certs {settings.ssl_ca_certs}", "give a PEM file of certificates"):
            context.load_verify_locations(settings.ssl_ca_certs)
    if settings.ssl_ciphers:
        with _naming(f"--ssl-ciphers {settings.ssl_ciphers}", "give a list in OpenSSL's format"):
            context.set_ciphers(settings.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    return context


@contextmanager
def _naming(setting: str, remedy: str) -> Iterator[None]:
    """Turns OpenSSL's error into one that names the setting at fault."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot use {setting} ({error.strerror or error.args[0]}): {remedy}") from None


def _refuse_password() -> NoReturn:
    """Stops start-up, where OpenSSL would ask for the key's password on a terminal and wait."""
    raise SetupError("the TLS key has a password: save it without one, with `openssl pkey`")
