name: web
runtimes: [shell, coreutils]
capabilities:
  filesystem:
    write: ["./**"]
  process:
    execute: [curl, getent, busctl, unshare]
  network:
    enabled: true
    domains: [files.example.com]
    addresses: [192.0.2.90]
