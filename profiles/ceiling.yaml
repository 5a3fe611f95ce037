# The most that a member of fencekernel-users can allow, by a manifest or by a grant. Root is not bound.
# It is read at each launch and each grant. A key that is left out has the value shown here.
# A path is a file or a folder/**, starts with / or ~/, and is written with its links resolved.
schema: 1

runs_per_user: 8
# The longest that a grant may last.
max_ttl: 7d

# A manifest or a grant that goes beyond these is refused. What a runtime needs comes with the runtime.
allow:
  runtimes: ["*"]
  read: ["/**"]
  write: ["/**"]
  execute: ["/**"]
  domains: ["*"]

# These are denied in every run, whatever it is granted. The paths may have any wildcards.
deny:
  paths: []
  # The metadata services of clouds hand out credentials.
  hosts: [169.254.0.0/16, 100.100.100.200, "fd00:ec2::254"]

# What --trust may lift.
trust:
  secrets: []
  # A single file, or a folder of secrets, must be under `secrets` too.
  unprotect: []
  addresses: ["*"]
  sockets: [ssh-agent]
  # The hosts to which a manifest's `services` may send a key.
  services: ["*"]
