"""Keeps the ports that MPI opens on loopback.

Open MPI's launchers and its TCP transport, and MPICH's mpirun, listen on every interface whatever their settings say.
A network namespace would hide them, but a container is rarely allowed one, and it would cut off the library's own
downloads. A seccomp filter needs no privilege: it pauses each bind() until a thread here has seen its address.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import threading
from contextlib import suppress

# The architecture as seccomp names it, and the numbers of the seccomp, socket and bind system calls.
_MACHINES = {"x86_64": (0xC000003E, 317, 41, 49), "aarch64": (0xC00000B7, 277, 198, 200)}
_OLDEST_LINUX = (5, 5)  # the first that lets a paused call go on

# From <linux/seccomp.h>, <linux/filter.h> and <linux/prctl.h>.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_RET_ALLOW, _RET_USER_NOTIF, _RET_ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_MODE_FILTER, _FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_CONTINUE = 1, 4, 8, 1
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QI28xq32x")  # its id, the caller's thread, and bind's second argument
_PR_SET_NO_NEW_PRIVS = 38

# Where the host is in a sockaddr, and what replaces a wildcard.
_LOOPBACK: dict[int, tuple[int, bytes]] = {
    socket.AF_INET: (4, socket.inet_pton(socket.AF_INET, "127.0.0.1")),
    socket.AF_INET6: (8, socket.inet_pton(socket.AF_INET6, "::1")),
}


def confine_children() -> None:
    """A process that this thread starts gets loopback when it asks for any port on every interface.

    A port or an address that it names is somebody's choice, and stays. Raises OSError where the kernel cannot do this.
    """
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.system() != "Linux" or platform.machine() not in _MACHINES or release < _OLDEST_LINUX:
        raise OSError("it takes Linux 5.5 or later, on x86-64 or arm64")
    threading.Thread(target=_answer_binds, args=(_install_filter(),), daemon=True).start()


def _install_filter() -> int:
    architecture, seccomp, new_socket, bind = _MACHINES[platform.machine()]
    # Where IPv6 is switched off, as in many containers, Open MPI cannot bind ::1. It does cope with no IPv6 at all.
    on_ipv6 = _RET_ALLOW if _has_ipv6_loopback() else _RET_ERRNO | errno.EAFNOSUPPORT
    steps = [  # an operation, how many steps to skip if equal and if not, and a value
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 0, 7, architecture),
        (_LOAD, 0, 0, _CALL_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, bind),
        (_RETURN, 0, 0, _RET_USER_NOTIF),
        (_JUMP_IF_EQUAL, 0, 3, new_socket),
        (_LOAD, 0, 0, _FIRST_ARGUMENT_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, socket.AF_INET6),
        (_RETURN, 0, 0, on_ipv6),
        (_RETURN, 0, 0, _RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Without SPEC_ALLOW, older kernels slow down every process that has a filter.
    listener: int = libc.syscall(seccomp, _SET_MODE_FILTER, _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW, program)
    if listener < 0:
        raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def _has_ipv6_loopback() -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6) as trial:
        trial.bind(("::1", 0))
        return True
    return False


def _answer_binds(listener: int) -> None:
    while True:
        with suppress(OSError):  # the caller has died meanwhile
            fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, notification := bytearray(_NOTIFICATION.size))
            call, thread, sockaddr = _NOTIFICATION.unpack(notification)
            try:
                _replace_wildcard(thread, sockaddr)
            except PermissionError as error:
                os.write(2, f"warning: MPI may listen on every interface ({error})\n".encode())
            finally:
                fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, struct.pack("QqiI", call, 0, 0, _FLAG_CONTINUE))


def _replace_wildcard(thread: int, sockaddr: int) -> None:
    with open(f"/proc/{thread}/mem", "r+b", buffering=0) as memory:
        family, port = struct.unpack("HH", os.pread(memory.fileno(), 4, sockaddr).ljust(4))
        if family in _LOOPBACK and port == 0:
            offset, loopback = _LOOPBACK[family]
            if not any(os.pread(memory.fileno(), len(loopback), sockaddr + offset)):
                os.pwrite(memory.fileno(), loopback, sockaddr + offset)
