"""Runs the ranks of a machine other than node 0. All are followers, and this process only passes the steps on."""

from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from ..api import FirstNode
from ..machine.group import place_ranks
from ..machine.meeting import NetworkMeeting
from ..model.loader import Setup
from .followers import FollowerProcesses
from .node_traits import traits_of


def follow_first_node(setup: Setup, first: FirstNode) -> NoReturn:
    store_port = first.join(traits_of(setup))
    groups = place_ranks(setup.config, first.node_rank)
    processes = FollowerProcesses(groups, setup, NetworkMeeting(first.address, store_port))
    writer = ThreadPoolExecutor(1, "steps")  # A frozen follower blocks its pipe, which must not hide node 0's loss.
    try:
        while True:
            writer.submit(processes.write, first.receive())
    finally:
        writer.shutdown(wait=False, cancel_futures=True)
        processes.kill()
