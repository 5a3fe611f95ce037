name: word-count
runtimes: [python]
capabilities:
  filesystem:
    read: ["./**"]
    write: ["./out/**"]
