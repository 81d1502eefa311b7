"""Linux's own confinement, for the interpreter's child process, which runs this as source text.

Landlock decides which files may be opened. A seccomp filter allows only the system calls that
computing needs, and so closes what Landlock leaves open: sockets, signals, a file's mode and more.
"""

import ctypes
import errno
import os
import site
import struct
import sys

_SYSTEM = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"]
_SYSTEM += ["/nix/store", "/etc/ld.so.cache", "/dev/urandom"]
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column below, AUDIT_ARCH
# name:number on x86_64:number on aarch64, if it has that call
_CALLS = """
    read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 pwrite64:18:68 lseek:8:62
    openat:257:56 close:3:57 dup:32:23 dup2:33: dup3:292:24 pipe2:293:59 fcntl:72:25 fsync:74:82
    stat:4: lstat:6: fstat:5:80 newfstatat:262:79 statx:332:291 access:21: faccessat:269:48
    readlink:89: readlinkat:267:78 getdents64:217:61 getcwd:79:17 chdir:80:49 ftruncate:77:46
    mkdir:83: mkdirat:258:34 rmdir:84: unlink:87: unlinkat:263:35 rename:82: renameat:264:38
    brk:12:214 mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233
    clone:56:220 futex:202:98 set_robust_list:273:99 rseq:334:293 exit:60:93 exit_group:231:94
    sched_yield:24:124 sched_getaffinity:204:123 prlimit64:302:261 getrusage:98:165 times:100:153
    rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139 sigaltstack:131:132 kill:62:129
    tgkill:234:131 alarm:37: setitimer:38:103 restart_syscall:219:128 poll:7: ppoll:271:73
    select:23: pselect6:270:72 clock_gettime:228:113 clock_getres:229:114 clock_nanosleep:230:115
    gettimeofday:96:169 getpid:39:172 gettid:186:178 getuid:102:174 geteuid:107:175 getgid:104:176
    getegid:108:177 uname:63:160 sysinfo:99:179 getrandom:318:278
"""
_CLONE3, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 435, 444, 445, 446  # alike on all machines


def is_available() -> bool:
    known = sys.platform == "linux" and os.uname().machine in _MACHINES and sys.maxsize > 2**32
    return known and _landlock_version() > 0


def _landlock_version() -> int:
    return ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_long(0), 1)


def _libc(function: str, *arguments: int | bytes) -> int:
    wide = [ctypes.c_long(x) if isinstance(x, int) else x for x in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)) < 0:
        sys.exit(f"cannot confine it: {os.strerror(ctypes.get_errno())}")
    return result


def _confine_files() -> None:
    """Libraries may be read, and only the working folder may be changed."""
    write_file, read_file, read_folder = 2, 4, 8
    every_right = (1 << {1: 13, 2: 14}.get(_landlock_version(), 15)) - 1  # that this kernel knows
    rules = _libc("syscall", _CREATE_RULESET, struct.pack("Q", every_right), 8, 0)
    # Not all of sys.path, on which an editable install puts a user's whole project.
    python = [f"{x}/{y}" for x in (sys.prefix, sys.base_prefix) for y in ("lib", sys.platlibdir)]
    libraries = [*_SYSTEM, *python, *site.getsitepackages()]
    allowed = {path: read_file | read_folder * os.path.isdir(path) for path in libraries}
    allowed |= {os.devnull: read_file | write_file, ".": every_right}
    for path in filter(os.path.exists, allowed):
        beneath = os.open(path, os.O_PATH)
        _libc("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", allowed[path], beneath), 0)
        os.close(beneath)
    _libc("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def _confine_calls() -> None:
    load, mask, if_equal, if_at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06  # BPF's instructions
    allow, fail, whole, new_thread = 0x7FFF0000, 0x50000, 0xFFFFFFFF, 0x10000
    only_if = {  # which argument, which of its bits, and the values that they may have
        "kill": (0, whole, [os.getpid()]),
        "tgkill": (0, whole, [os.getpid()]),
        "prlimit64": (0, whole, [0]),  # its own limits
        "clone": (0, new_thread, [new_thread]),
        "fcntl": (1, whole, [0, 1, 2, 3, 4, 1030]),  # copies and flags; F_SETOWN would signal
        # Before Linux 6.2, Landlock lets a file be emptied by opening it other than for writing.
        "openat": (2, os.O_TRUNC | 3, [0, 1, 2, os.O_TRUNC | 1, os.O_TRUNC | 2]),
    }
    column, architecture = _MACHINES[os.uname().machine]
    # Each step is an instruction, how many to skip if it holds and if not, and its operand.
    allowed, denied = (answer, 0, 0, allow), (answer, 0, 0, fail | errno.EACCES)
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), denied, (load, 0, 0, 0)]
    # Newer calls seem to be missing, so that libc falls back on those above.
    steps += [(if_at_least, 0, 1, _CLONE3), (answer, 0, 0, fail | errno.ENOSYS)]
    for name, *numbers in (call.split(":") for call in _CALLS.split()):
        rule = [allowed]
        if name in only_if:
            argument, bits, values = only_if[name]
            rule = [(load, 0, 0, 16 + 8 * argument), (mask, 0, 0, bits)]
            rule += [x for value in values for x in ((if_equal, 0, 1, value), allowed)] + [denied]
        if numbers[column]:
            steps += [(if_equal, 0, len(rule), int(numbers[column])), *rule]
    steps.append(denied)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _libc("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))  # PR_SET_SECCOMP


if __name__ == "__main__":
    _libc("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS, which both need
    _confine_files()
    _confine_calls()
