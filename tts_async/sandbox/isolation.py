"""The kernel's restrictions on a sandboxed process. Everything that is not listed here is denied."""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import socket
import struct
import sys
import sysconfig
import tempfile
import termios

import landlock
import pyseccomp
from landlock import FSAccess, plumbing
from pyseccomp import ALLOW, EQ, LT, MASKED_EQ, Arg

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 1, 22, 2
_BPF_INSTRUCTION_BYTES = 8
_MAX_OPEN_FILES = 32
_MADV_HWPOISON = 100
_THREAD_FLAGS = os.CLONE_THREAD | os.CLONE_FILES  # One descriptor table shows every open file.
# Shared libraries that Python's extension modules load.
_LIBRARY_DIRECTORIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"{sys.base_prefix}/lib")
_DEVICE_FILES = {
    "/etc/ld.so.cache": FSAccess.READ_FILE,
    "/dev/urandom": FSAccess.READ_FILE,
    "/dev/null": FSAccess.READ_FILE | FSAccess.WRITE_FILE,
}
# These affect only the calling process, or files that Landlock guards. None starts a process, opens a socket,
# sends a signal or changes a file's metadata.
_ALLOWED_CALLS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir
    unlink unlinkat rename renameat renameat2 brk mmap munmap mremap mprotect futex set_robust_list
    rseq rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer getitimer pause
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit getrandom
    getpid gettid getuid geteuid getgid getegid uname sysinfo sched_getaffinity sched_yield exit exit_group
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait sendto recvfrom getsockname
"""
_ALLOWED_ARGUMENTS = [
    ("clone", Arg(0, MASKED_EQ, _THREAD_FLAGS, _THREAD_FLAGS)),
    # Excludes the advice with which root can disable physical pages.
    ("madvise", Arg(2, LT, _MADV_HWPOISON)),
    # Before Linux 6.2, Landlock does not stop O_TRUNC from emptying a file that is not opened for writing.
    *(
        ("openat", Arg(2, MASKED_EQ, mask, flags))
        for mask, flags in [(os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)]
    ),
    # Excludes F_SETOWN, which would direct signals to another process.
    *(
        ("fcntl", Arg(1, EQ, command))
        for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC)
    ),
    *(("ioctl", Arg(1, EQ, request)) for request in (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)),
    # asyncio needs a connected pair. Unlike a datagram socket, it cannot send to an address.
    ("socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)),
    # Reading any limit, and setting the stack size, which counts towards the memory limit.
    ("prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0)),
    ("prlimit64", Arg(0, EQ, 0), Arg(1, EQ, resource.RLIMIT_STACK)),
]


class Isolation:
    """The restrictions of processes that work in `directory`, prepared once for many forked processes.

    Raises OSError if the kernel lacks Landlock.
    """

    def __init__(self, directory: str) -> None:
        self._prctl = ctypes.CDLL(None, use_errno=True).prctl
        self._prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p]
        self._instructions = ctypes.create_string_buffer(bytecode := _compile_filter(), len(bytecode))
        instruction_count = len(bytecode) // _BPF_INSTRUCTION_BYTES
        self._filter = struct.pack("HP", instruction_count, ctypes.addressof(self._instructions))
        self._ruleset = _build_ruleset(directory)
        # These calls are cached, so that `Ruleset.apply` does not load the C functions in every process.
        plumbing.get_prctl()
        plumbing.get_restrict_self()

    def confine(self, cpu_seconds: int, memory_bytes: int, file_bytes: int) -> None:
        """Irreversibly restrict this process, which must have one thread, and apply these limits."""
        self._call_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        ctypes.set_errno(0)  # The landlock package treats any errno as a failure of its own call.
        self._ruleset.apply()
        for kind, limit in (
            (resource.RLIMIT_CPU, cpu_seconds),
            (resource.RLIMIT_AS, memory_bytes),
            (resource.RLIMIT_DATA, memory_bytes),  # Replaces the soft limit of a grading worker.
            (resource.RLIMIT_FSIZE, file_bytes),
            (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
            (resource.RLIMIT_CORE, 0),
        ):
            inherited = resource.getrlimit(kind)[1]
            value = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
            resource.setrlimit(kind, (value, value))
        self._call_prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._filter)

    def _call_prctl(self, option: int, value: int, data: bytes | None = None) -> None:
        if self._prctl(option, value, data) != 0:
            raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _build_ruleset(directory: str) -> landlock.Ruleset:
    """Return Landlock rules that allow reading the Python installation, and using files in `directory`."""
    installation = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    readable_directories = {os.path.realpath(path) for path in (*installation, *_LIBRARY_DIRECTORIES)}
    rules = dict.fromkeys(readable_directories, FSAccess.READ_FILE | FSAccess.READ_DIR) | _DEVICE_FILES
    ctypes.set_errno(0)
    # Without subdirectories or links, one listing measures the disk usage.
    rules[directory] = (
        FSAccess.all_file() & ~FSAccess.EXECUTE | FSAccess.READ_DIR | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE
    )
    ruleset = landlock.Ruleset()
    for path, access in rules.items():
        if os.access(path, os.F_OK):
            ruleset.allow(path, rules=access)
    return ruleset


def _compile_filter() -> bytes:
    """Return the seccomp filter as BPF bytecode. Compiling it takes longer than running most programs."""
    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)  # A binary tree, which the kernel installs faster.
    for name in _ALLOWED_CALLS.split():
        rules.add_rule(ALLOW, name)
    for name, *arguments in _ALLOWED_ARGUMENTS:
        rules.add_rule(ALLOW, name, *arguments)
    # A filter cannot read the flags of clone3. With this error, the C library falls back to clone.
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
