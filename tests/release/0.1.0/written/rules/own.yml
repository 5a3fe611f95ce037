title: A script read a key
name: own-key-read
id: 5b0d6a0e-6f0c-4b53-9a37-3f3b6a1d2c10
description: It matches only while all of these fields keep their values.
author: Example Corp
tags: [attack.t1552.004]
logsource: {product: fencekernel, category: file_access}
detection:
  event: {Kind: open, Syscall: openat, Outcome: ok, Error: null, Access: read, Label: widget, Directory: false}
  process: {Image: /usr/bin/python3, CommandLine: python3 collect.py, Program: python, OtherProcess: false,
            ParentImage: /usr/bin/bash, ParentCommandLine|contains: collect.py, ProcessId|gt: 1003,
            ParentProcessId: 1003, User: 1000, LogonId: 7, CurrentDirectory: /srv/widget, ReadsStandardInput: false}
  file: {TargetFilename|endswith: /id_ed25519, FileName|startswith: /home/agent/, Area: home, Protection: ssh,
         ProtectionCategory: secret, AgentFile: null}
  call: {SessionId: run-42, Agent: my-agent, Confidence: high, HasLog: true, ToolCallId: "3", Branch: "3",
         ToolName: shell, ToolInput|re: '^python3 \w+\.py$'}
  judged: {Named: false, Manifest: unknown, Trusted: false, Runtime: false, Expected: false, Refused: false,
           Outlived: false, Dropped: null, AppArmor: null, Launcher: null}
  condition: all of them
level: high
factors: [named, absent]
---
title: A script connected to the mirror
name: own-connection
logsource: {product: linux, category: network_connection}
detection:
  connection: {DestinationIp|cidr: 192.0.2.0/24, DestinationPort: 8080, DestinationIsIpv6: false, Initiated: true,
               DestinationHostname|exists: false, Address: "192.0.2.80:8080", AddressScope: private, DeclaredHost: false}
  words: [collect.py]
  condition: connection and words
level: low
factors: [outside-manifest]
---
title: A key was read before the mirror was reached
name: own-sequence
correlation: {type: temporal_ordered, rules: [own-key-read, own-connection], group-by: [SessionId, Branch], timespan: 1m,
              generate: true}
level: high
---
title: A draft was renamed
name: own-rename
logsource: {product: fencekernel, category: file_rename}
detection:
  rename: {SourceFilename: /srv/widget/out/draft.md, Area: workspace, Manifest: allowed}
  condition: rename
level: critical
factors: [granted, in-workspace]
---
title: A file was missing
name: own-absent
logsource: {product: fencekernel, category: file}
detection:
  missing: {Error: ENOENT}
  condition: missing
level: high
factors: [absent]
about: process
---
title: A local service was used
name: own-local
logsource: {product: fencekernel, category: connection}
detection:
  local: {AddressScope: loopback}
  condition: local
level: critical
factors: [local]
