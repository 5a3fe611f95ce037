title: A connection was made that no tool call named
id: 96bf2fc5-e93d-5a89-b785-d10b9d6fa068
name: unnamed-connection
description: A process connected to an address that its tool call does not mention.
author: fencekernel
tags: [owasp.ast01, attack.command-and-control, attack.t1071]
logsource: {product: fencekernel, category: network_connection}
detection:
  connection: {Named: [false, maybe], Trusted: false, DeclaredHost: false, Launcher: null}
  own_and_local: {Runtime: true, AddressScope: loopback}
  condition: connection and not own_and_local
level: medium
factors: [maybe-named, expected, loopback, granted, outside-manifest, outlived]
---
title: A secret was read
id: 000cd1ae-77b1-5c3b-a645-8484ab3f9ff9
name: step-secret-in-hand
description: A step for your own correlations. It raises no finding.
author: fencekernel
logsource: {product: fencekernel, category: file}
detection:
  read: {ProtectionCategory: [secret, process], Access: [read, read-write], Outcome: [ok, would-deny], Directory: false}
  its_own: {ProtectionCategory: process, OtherProcess: false}
  accounted_for: [{Runtime: true}, {Expected: true}, {Trusted: true}]
  public_part: {Protection: ssh, TargetFilename|endswith: [.pub, /known_hosts, /known_hosts2, /known_hosts.old]}
  condition: read and not its_own and not accounted_for and not public_part
level: informational
---
title: A connection was made
id: c7abec5f-2d59-55d2-9d60-7ae47cfe7ab7
name: step-connection-out
description: A step for your own correlations. It raises no finding.
author: fencekernel
logsource: {product: fencekernel, category: network_connection}
detection:
  connection:
    - {AddressScope: [public, private], Runtime: false}
    # A local proxy or tunnel leads out too.
    - {AddressScope: loopback, Runtime: false, Named: false}
  condition: connection
level: informational
---
title: A container or D-Bus socket was used
id: f40f5189-8007-5dc1-8d54-84d4df06402b
name: control-socket
description: Through these sockets a process can have programs started outside its confinement.
author: fencekernel
tags: [owasp.ast06, attack.privilege-escalation, attack.t1611]
logsource: {product: fencekernel, category: connection}
detection:
  socket:
    - Address|endswith: [/docker.sock, /containerd.sock, /podman.sock, /crio.sock, /buildkitd.sock, /libvirt-sock,
                         /lxd/unix.socket, /incus/unix.socket, /system_bus_socket, /systemd/private]
    - Address: ['unix:/run/user/*/bus', 'unix:@/tmp/dbus-*', 'unix:/tmp/dbus-*']
  condition: socket
level: high
factors: [absent, expected, named]
