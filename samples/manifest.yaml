# What the release-notes skill of the sample recordings says that it needs.
schema: 1
name: release-notes
version: "1.0"
purpose:
  - Draft release notes from the change log
runtimes: [python, git]
capabilities:
  filesystem:
    read: ["./**"]
    write: ["./notes/**"]
  process:
    execute: [grep, wc]
  network:
    enabled: false
