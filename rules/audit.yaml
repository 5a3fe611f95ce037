# The syscalls that attribution needs, and what each architecture calls them.
schema: 1
syscalls:
  exec: [execve, execveat]
  open: [open, creat, openat, openat2, open_by_handle_at, truncate, truncate64]
  connect: [connect]
  fork: [clone, clone3, fork, vfork, exit_group]
  rename: [rename, renameat, renameat2, link, linkat, symlink, symlinkat]
  delete: [unlink, unlinkat, rmdir]
  inspect: [ptrace, process_vm_readv]
  io_uring: [io_uring_setup]
# Each machine lists its 32-bit architecture too, because 64-bit rules do not see 32-bit programs.
machines:
  x86_64: {b64: x86_64, b32: i386}
  i686: {b32: i386}
  aarch64: {b64: aarch64, b32: arm}
  armv7l: {b32: arm}
  ppc64le: {b64: ppc64}
  s390x: {b64: s390x, b32: s390}
  riscv64: {b64: riscv64}
lacks:
  x86_64: [truncate64]
  ppc64: [truncate64]
  s390x: [truncate64]
  aarch64: [truncate64, open, creat, fork, vfork, rename, link, symlink, unlink, rmdir]
  riscv64: [truncate64, open, creat, fork, vfork, rename, renameat, link, symlink, unlink, rmdir]
# These can also connect through socketcall(2).
socketcall: [i386, ppc64, s390x, s390]
# Under a profile, reads of root's own files in these folders are left out, unless --full is given.
routine_folders: [/usr/lib, /usr/share, /usr/local/lib]
