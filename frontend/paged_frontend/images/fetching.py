"""Fetches images by URL, only from the hosts and the folder that the operator has allowed.

A URL is parsed once, and the client is given that same parsed object. Each redirect is checked as the first URL was.
"""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from paged_common.images.header import BadImage
from paged_inference_engine.api import SetupError

from ..generations.generation import Unavailable

MAX_FETCHED_BYTES = 64 * 2**20  # for all of one request's images
FETCH_SECONDS = 20.0  # likewise
MAX_BYTES_UNDER_WAY = 2**30  # for all the requests that are still fetching
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2**14  # Parsing a URL holds up the event loop, and the parser caches the text.
CONNECTIONS = 8  # for each request
_REDIRECTS = 301, 302, 303, 307, 308
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")
_WANTED_URL = "must start with data:image/TYPE;base64, or with https://, http:// or file://"
_CARRY_IPV4 = ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("::/96")  # in their last 32 bits


class _Refusal(Exception):
    """Says what is wrong with a URL. It names no more than the host, since the rest may hold a secret."""


@dataclass(slots=True)
class _Total:
    size: int = 0


class _Budget:
    """Counts the bytes that one request has fetched. Until it is closed, they also count in the total of all."""

    def __init__(self, under_way: _Total) -> None:
        self._under_way = under_way
        self._spent = 0

    def spend(self, size: int) -> None:
        if self._spent + size > MAX_FETCHED_BYTES:
            raise _Refusal(f"the images that a request names by URL may have {MAX_FETCHED_BYTES >> 20} MiB in all")
        if self._under_way.size + size > MAX_BYTES_UNDER_WAY:
            raise Unavailable(429, "the server is fetching too many images by URL: try again shortly")
        self._spent += size
        self._under_way.size += size

    def close(self) -> None:
        self._under_way.size -= self._spent


class Fetcher:
    def __init__(self, domains: Sequence[str], folder: str | Path | None) -> None:
        self._domains = [domain.lower().removesuffix(".").strip("[]") for domain in domains]
        if bad := [domain for domain in self._domains if not _HOST_PATTERN.fullmatch(domain)]:
            wanted = "hosts with no scheme or port, such as images.example.com or *.example.com"
            raise SetupError(f"--allowed-media-domains cannot have {bad[0]!r}: it takes {wanted}")
        self._folder = Path(folder).expanduser().absolute() if folder else None
        if self._folder and not self._folder.is_dir():
            raise SetupError(f"--allowed-local-media-path must be a folder, and {self._folder} is none")
        self._under_way = _Total()

    async def fetch(self, urls: dict[str, str]) -> dict[str, bytes]:
        """Takes URLs by their places in a request, and returns the files by the same places."""
        with closing(_Budget(self._under_way)) as budget:
            return await self._fetch_all(urls, budget)

    async def _fetch_all(self, urls: dict[str, str], budget: _Budget) -> dict[str, bytes]:
        connector = aiohttp.TCPConnector(resolver=_CheckingResolver(self._domains), limit=CONNECTIONS)
        async with aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"Accept-Encoding": "identity"},
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = {
                        place: group.create_task(self._fetch_one(session, url, place, budget))
                        for place, url in urls.items()
                    }
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return {place: task.result() for place, task in tasks.items()}

    async def _fetch_one(self, session: aiohttp.ClientSession, text: str, place: str, budget: _Budget) -> bytes:
        if len(text) > MAX_URL_LENGTH:
            limit = f"only the first kind may be longer than {MAX_URL_LENGTH:,} characters"
            raise BadImage(place, f"its URL {_WANTED_URL}, and {limit}")
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                url = URL(text)
                if url.scheme == "file":
                    path, size = await asyncio.to_thread(self._find_file, url)
                    budget.spend(size)
                    return await asyncio.to_thread(_read, path, size)
                return await self._download(session, url, budget)
        except _Refusal as refusal:
            raise BadImage(place, str(refusal)) from None
        except TimeoutError:
            raise BadImage(place, f"it was not fetched within {FETCH_SECONDS:g} s") from None
        except ValueError:
            raise BadImage(place, "its URL is not valid") from None
        except (aiohttp.ClientError, OSError) as error:
            raise BadImage(place, f"it could not be fetched ({type(error).__name__})") from None

    async def _download(self, session: aiohttp.ClientSession, url: URL, budget: _Budget) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            self._check(url)
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise _Refusal(f"{url.host} answered with status {response.status}")
                pieces = []
                async for piece in response.content.iter_any():
                    budget.spend(len(piece))
                    pieces.append(piece)
                return b"".join(pieces)
        raise _Refusal(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise _Refusal(f"its URL {_WANTED_URL}")
        host = url.raw_host.removesuffix(".")
        if host in self._domains:
            return
        if not any(domain.startswith("*") and host.endswith(domain[1:]) for domain in self._domains):
            remedy = "send the image in a data: URL, or start the server with that host"
            raise _Refusal(f"{host[:100]} is not in --allowed-media-domains: {remedy}")
        is_address = ":" in host or host.replace(".", "").isdecimal()  # The client asks no resolver about these.
        if is_address and not is_public(host):
            raise _not_public(host)

    def _find_file(self, url: URL) -> tuple[Path, int]:
        """Returns the path and the size of a file that may be read."""
        if not self._folder:
            raise _Refusal("a file: URL needs a server that was started with --allowed-local-media-path")
        try:
            path = Path(url.path).resolve(strict=True)
            is_allowed = path.is_relative_to(self._folder.resolve()) and path.is_file()
        except (OSError, RuntimeError):  # The second is for a loop of links.
            is_allowed = False
        if not is_allowed or url.host not in (None, "localhost"):  # One message tells nothing of what lies outside.
            raise _Refusal("there is no such file in --allowed-local-media-path")
        return path, path.stat().st_size


def _read(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


class _CheckingResolver(aiohttp.ThreadedResolver):
    """Lets only a host that is listed exactly have a private address. The client connects to what this returns."""

    def __init__(self, domains: list[str]) -> None:
        super().__init__()
        self._domains = domains

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        if host.removesuffix(".") not in self._domains and not all(is_public(each["host"]) for each in found):
            raise _not_public(host)
        return found


def is_public(text: str) -> bool:
    """Judges an IPv6 address that carries an IPv4 one by the latter. What is no ordinary address is not public."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.is_site_local or address.is_reserved:
            return bool(address.ipv4_mapped and is_public(str(address.ipv4_mapped)))
        else:
            address = address.sixtofour or address
    return address.is_global and not address.is_multicast


def _not_public(host: str) -> _Refusal:
    return _Refusal(f"{host[:100]} has a private address, so --allowed-media-domains must list it exactly")
