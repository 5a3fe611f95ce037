# What `fencekernel run` allows when there is no manifest of the project's or of yours.
schema: 1
name: default
runtimes: [developer]
capabilities:
  filesystem:
    write: ["./**"]
  network:
    enabled: true
    # An agent's runtime adds its own hosts. An empty list would allow every host, and this one matches none.
    domains: [none.invalid]
