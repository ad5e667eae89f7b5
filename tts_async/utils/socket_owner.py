"""Determines which local user opened a TCP connection to this process."""

import os
import socket
import struct
from contextlib import suppress

type SocketAddress = tuple[str, int]

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_ALL_STATES = 0xFFFFFFFF
_OWNER_OFFSET = _HEADER.size + 64  # Of `idiag_uid` and `idiag_inode` in a response.


def is_own_connection(peer: SocketAddress, local: SocketAddress) -> bool:
    """Return whether this process's user holds the loopback socket that connects `peer` to `local`."""
    try:
        user_id, inode = _query_socket(peer, local)
    except OSError, AttributeError:  # macOS and gVisor have no sock_diag.
        return _search_own_processes(peer, local)
    return user_id == os.geteuid() and inode != 0  # A closed socket has no inode, and reports user 0.


def _query_socket(source: SocketAddress, destination: SocketAddress) -> tuple[int, int]:
    """Return the user id and inode of the TCP socket from `source` to `destination`, in constant time."""
    (source_host, source_port), (destination_host, destination_port) = source, destination
    family = socket.AF_INET6 if ":" in source_host else socket.AF_INET
    hosts = socket.inet_pton(family, source_host), socket.inet_pton(family, destination_host)
    # The struct inet_diag_req_v2. Its last two fields mean any interface, and no socket cookie.
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
    request += struct.pack("!HH16s16sIq", source_port, destination_port, *hosts, 0, -1)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(header + request)
        response = netlink.recv(4096, socket.MSG_DONTWAIT)
    _, message_type, *_ = _HEADER.unpack_from(response)
    if message_type != _SOCK_DIAG_BY_FAMILY:
        raise OSError("sock_diag reported no such socket.")
    return struct.unpack_from("=II", response, _OWNER_OFFSET)


def _search_own_processes(source: SocketAddress, destination: SocketAddress) -> bool:
    """Return whether a process of this process's user has a TCP socket from `source` to `destination`."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective == os.geteuid() and any(
                (connection.laddr, connection.raddr) == (source, destination)
                for connection in process.net_connections("tcp")
            ):
                return True
    return False
