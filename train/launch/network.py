"""Which network interface a rank listens on.

Left alone, gloo listens on the address that the host's name resolves to. On Debian and Ubuntu that is
127.0.1.1, which no other node can reach. So a rank takes the interface through which it reaches the master.
Ranks on the master's own machine reach it without a network, and take the one that leads to the other nodes.
"""

import socket
import sys
from collections.abc import Sequence
from ipaddress import ip_address

import psutil

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def outward_address(connection: socket.socket) -> str | None:
    """This machine's address in a connection, or None if the other end is on this machine too."""
    ours, theirs = connection.getsockname()[0], connection.getpeername()[0]
    return None if ip_address(theirs).is_loopback or theirs in _interfaces() else ours


def interface_settings(addresses: Sequence[str | None], rank: int) -> dict[str, str]:
    """The environment variables for `rank`, given each rank's `outward_address` toward the master.

    Between nodes NCCL is left to choose, since it prefers the fast network and never goes by the host's name.
    """
    other_nodes = [address for address in addresses if address is not None]
    if not other_nodes:
        return ON_LOOPBACK
    address = addresses[rank] or _address_toward(other_nodes[0])
    return {"GLOO_SOCKET_IFNAME": _interfaces()[address]}


def _address_toward(address: str) -> str:
    family = socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))  # this looks up the route and sends nothing, so any port will do
        except OSError as error:
            raise ConnectionError(
                f"there is no route to the node at {address} ({error}); "
                "name on every node an interface that reaches the others in GLOO_SOCKET_IFNAME"
            ) from error
        return probe.getsockname()[0]


def _interfaces() -> dict[str, str]:
    """The name of the interface that has each of this machine's addresses."""
    return {
        entry.address.partition("%")[0]: name  # a link-local IPv6 address ends in %name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
