"""Holds what the nodes say to each other, in msgpack over ZeroMQ's CURVE, and what they must have in common."""

from importlib.metadata import version

import msgspec
import zmq

from paged_common.settings import WorkerSettings
from paged_common.sources import identity
from paged_inference_engine.api import Traits

from ..loading import ModelLoader

SILENCE_SECONDS = 10  # A machine that loses its power or its network closes nothing, and is given up after this long.
# ZeroMQ's own thread sends and answers heartbeats, so a process that is merely busy is never taken for lost.
SOCKET_OPTIONS: dict[int, int] = {
    zmq.HEARTBEAT_IVL: 1000,
    zmq.HEARTBEAT_TIMEOUT: 1000 * SILENCE_SECONDS,
    zmq.CONNECT_TIMEOUT: 1000 * SILENCE_SECONDS,
}
PIECE_BYTES = 2**20  # Heartbeats wait behind a message, so an adapter must not travel as a single one.
VERSION = "the version of paged-serving"


class Join(msgspec.Struct, tag=True):
    """This is the one message that goes to node 0. Every release must be able to read it, and `Refusal`."""

    node_rank: int
    traits: Traits


class Refusal(msgspec.Struct, tag=True):
    reason: str


class Start(msgspec.Struct, tag=True):
    """Says that all nodes have joined."""

    store_port: int


class Steps(msgspec.Struct, tag=True):
    """Holds the next piece of the engine's stream."""

    data: bytes


class Ready(msgspec.Struct, tag=True):
    """Says that the model is loaded and warm."""


class Ping(msgspec.Struct, tag=True):
    """Asks for no answer. Node 0 learns of a lost connection by failing to send this."""


Order = Refusal | Start | Steps | Ready | Ping

encode = msgspec.msgpack.encode
decode_join = msgspec.msgpack.Decoder(Join).decode
decode_order = msgspec.msgpack.Decoder(Order).decode


def secret_of(settings: WorkerSettings) -> str:
    """Gives this link keys of its own, so that a frontend that dials the wrong port is refused at the handshake."""
    assert settings.link_secret
    return f"nodes {settings.link_secret}"


def traits_of_files(loader: ModelLoader, fingerprinter: identity.Fingerprinter) -> Traits:
    """Returns what the engine's own traits leave out. It waits until every byte of the weights has been hashed."""
    adapters = [f"{name} ({digest})" for name, digest in fingerprinter.adapters().items()]
    return {
        VERSION: version("paged-serving"),
        "the digest of the weights": fingerprinter.weights(),
        "--lora-modules": ", ".join(adapters) or "none",
        "--draft": identity.digest_draft(loader.draft_folder) if loader.draft_folder else "none",
    }


def differences(first: Traits, other: Traits, node_rank: int) -> list[str]:
    """Words each trait in which a node differs from node 0. Another release is named alone, since its traits differ."""
    names = [name for name in first | other if first.get(name) != other.get(name)]
    if VERSION in names:
        names = [VERSION]
    return [f"{name} is {other.get(name)} on node {node_rank} but {first.get(name)} on node 0" for name in names]
