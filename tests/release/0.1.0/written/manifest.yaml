schema: 1
name: widget
version: "1.0"
description: Release helper
purpose: [Draft release notes]
runtimes: [shell]
capabilities:
  runtimes: [git]
  filesystem:
    read: ["./**", "~/notes/*.md", "${workspace}/../shared/", ~/.aws/credentials]
    write: ["./out/**", "./log-?.txt", ./.git/config]
    deny: ["./private/**"]
    unprotect: [./.git/config]
  process:
    execute: [cat]
  network:
    enabled: true
    domains: [example.com, "*.example.org", "example.net:8443"]
    addresses: ["127.0.0.1:5432"]
  secrets:
    access: true
