"""Says what an engine needs of the link between the machines, or *nodes*, that share one model.

The caller provides the link. It keeps strangers out, and ends the process on node 0 if another node is lost.
"""

from typing import Protocol

Traits = dict[str, str]  # All nodes must have these in common. Each key is the name that a refusal gives.


class OtherNodes(Protocol):
    """This is node 0's end of the link."""

    address: str  # The other nodes reach this machine at this IP address.

    def gather(self, traits: Traits, store_port: int) -> None:
        """Waits until every other node has joined with the same traits, and tells them the port."""

    def send(self, data: bytes) -> None:
        """Adds to the stream of bytes that every other node receives."""


class FirstNode(Protocol):
    """This is the end of the link on every node but node 0."""

    address: str  # This is the IP address of node 0. It is known once `join` has returned.
    node_rank: int  # This is our own.

    def join(self, traits: Traits) -> int:
        """Waits until all nodes have gathered, and returns the port of torch.distributed's store on node 0."""

    def receive(self) -> bytes:
        """Returns the next piece of the stream. It raises once node 0 is lost."""
