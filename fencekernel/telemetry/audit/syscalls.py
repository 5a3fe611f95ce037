"""The numbers of the syscalls that we interpret, on each architecture (as `ausyscall` lists them)."""

from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    """The syscall numbers and conventions of one processor architecture."""

    name: str
    byte_order: Literal["little", "big"]
    syscalls: dict[int, str]
    o_directory: int = 0x10000
    # s390x swaps clone's first two arguments.
    clone_flags_argument: int = 0


def _table(*parts: str) -> dict[int, str]:
    pairs = (pair.split("=") for part in (*parts, _EVERYWHERE) for pair in part.split())
    return {int(number): name for name, number in pairs}


_EVERYWHERE = "io_uring_setup=425 io_uring_enter=426 clone3=435 openat2=437"
_HISTORIC = """fork=2 open=5 creat=8 link=9 unlink=10 execve=11 ptrace=26 kill=37 rename=38 mkdir=39 rmdir=40
    symlink=83 truncate=92 socketcall=102 clone=120"""
_X86_64 = """open=2 socket=41 connect=42 bind=49 clone=56 fork=57 vfork=58 execve=59 kill=62 truncate=76
    rename=82 mkdir=83 rmdir=84 creat=85 link=86 unlink=87 symlink=88 ptrace=101 exit_group=231 openat=257
    mkdirat=258 unlinkat=263 renameat=264 linkat=265 symlinkat=266 open_by_handle_at=304 process_vm_readv=310
    renameat2=316 execveat=322"""
_I386 = """truncate64=193 vfork=190 exit_group=252 openat=295 mkdirat=296 unlinkat=301 renameat=302 linkat=303
    symlinkat=304 open_by_handle_at=342 process_vm_readv=347 renameat2=353 execveat=358 socket=359 bind=361
    connect=362"""
_ARM = """truncate64=193 vfork=190 exit_group=248 socket=281 bind=282 connect=283 openat=322 mkdirat=323
    unlinkat=328 renameat=329 linkat=330 symlinkat=331 open_by_handle_at=371 process_vm_readv=376
    renameat2=382 execveat=387"""
_PPC = """vfork=189 exit_group=234 openat=286 mkdirat=287 unlinkat=292 renameat=293 linkat=294 symlinkat=295
    socket=326 bind=327 connect=328 open_by_handle_at=346 process_vm_readv=351 renameat2=357 execveat=362"""
_S390 = """vfork=190 exit_group=248 openat=288 mkdirat=289 unlinkat=294 renameat=295 linkat=296 symlinkat=297
    open_by_handle_at=336 process_vm_readv=340 renameat2=347 execveat=354 socket=359 bind=361 connect=362"""
_GENERIC = """mkdirat=34 unlinkat=35 symlinkat=36 linkat=37 truncate=45 openat=56 exit_group=94 ptrace=117
    kill=129 socket=198 bind=200 connect=203 clone=220 execve=221 open_by_handle_at=265 process_vm_readv=270
    renameat2=276 execveat=281"""

_X32_BIT = 0x40000000
_x86_64 = _table(_X86_64)
_x32 = _table(_X86_64, "execve=520 ptrace=521 process_vm_readv=539 execveat=545")
_x86_64.update({number | _X32_BIT: name for number, name in _x32.items()})

# Keyed by the record's `arch=`.
ARCHITECTURES = {
    b"c000003e": Architecture("x86_64", "little", _x86_64),
    b"40000003": Architecture("i386", "little", _table(_HISTORIC, _I386)),
    b"c00000b7": Architecture("aarch64", "little", _table(_GENERIC, "renameat=38"), 0x4000),
    b"c00000f3": Architecture("riscv64", "little", _table(_GENERIC)),
    b"40000028": Architecture("arm", "little", _table(_HISTORIC, _ARM), 0x4000),
    b"c0000015": Architecture("ppc64le", "little", _table(_HISTORIC, _PPC), 0x4000),
    b"80000015": Architecture("ppc64", "big", _table(_HISTORIC, _PPC), 0x4000),
    b"14": Architecture("ppc", "big", _table(_HISTORIC, _PPC), 0x4000),
    b"80000016": Architecture("s390x", "big", _table(_HISTORIC, _S390), clone_flags_argument=1),
    b"16": Architecture("s390", "big", _table(_HISTORIC, _S390, "truncate64=193"), clone_flags_argument=1),
}
UNKNOWN_ARCHITECTURE = Architecture("unknown", "little", {})
