title: An agent's log was changed by another program
id: 2d587ff5-039b-5181-8989-b5f6bc9f7f87
name: log-tampering
description: Only the agent itself has a reason to change its log.
author: fencekernel
tags: [owasp.ast09, attack.defense-evasion, attack.t1070]
logsource: {product: fencekernel, category: file_change}
detection:
  change: {AgentFile: log, Runtime: false}
  condition: change
level: high
factors: [absent]
---
title: Auditing or confinement was tampered with
id: f6af1024-9515-5897-986f-5ca098431b25
name: audit-tampering
description: A process changed, or tried to change, the audit log or the settings that confine and watch it.
author: fencekernel
tags: [owasp.ast09, attack.defense-evasion, attack.t1562.012]
logsource: {product: fencekernel, category: any}
detection:
  files: {ProtectionCategory: evidence, Access: [write, read-write, move, delete]}
  rules: {Program: auditctl, Kind: exec, CommandLine|re: ' -(D|d|W|e ?0|[aA] ?(never|\w+,never|exclude)|r ?[1-9])'}
  profiles: {Program: [aa-teardown, aa-disable, aa-complain], Kind: exec}
  unloading: {Program: apparmor_parser, Kind: exec, CommandLine|re: ' (-[a-zA-Z]{0,4}[RrC]|--remove|--replace)'}
  stopping:
    Program: [systemctl, service, pkill, killall]
    Kind: exec
    CommandLine|contains: [auditd, apparmor, fencekernel]
    CommandLine|re: '\b(stop|disable|mask|kill|pkill|killall)\b'
  condition: 1 of them
level: high
