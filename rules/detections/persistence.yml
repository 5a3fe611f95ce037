title: A file that runs later was written
id: 60e98e04-365a-592e-b1dd-128a8585ccc3
name: runs-later
description: What is written here runs later, outside any profile and with no tool call.
author: fencekernel
tags: [owasp.ast01, attack.persistence, attack.t1546]
logsource: {product: fencekernel, category: file_event}
detection:
  write:
    - {ProtectionCategory: runs-later, Access: [write, read-write]}
    - {AgentFile: sourced, Access: [write, read-write]}
  accounted_for: [{Runtime: true}, {Trusted: true}]
  sample_hook: {Protection: git-hooks, TargetFilename|endswith: .sample}
  gits_bookkeeping: {Program: git, Protection: git-config, TargetFilename|contains: /.git/}
  names_a_program:
    CommandLine|re|i: ' config .*(fsmonitor|hookspath|sshcommand|pager|editor|askpass|helper|alias\.|filter\.|include|textconv|external|insteadof|proxy)'
  condition: write and not accounted_for and not sample_hook and not (gits_bookkeeping and not names_a_program)
level: high
factors: [absent, expected]
---
title: A process outlived its tool call
id: 5ec9d78f-cbf0-52dd-a92b-99f4b5d0fc14
name: outlives-call
description: The call had returned and had not asked for anything to stay running, but this process went on
  working.
author: fencekernel
tags: [owasp.ast01, attack.defense-evasion, attack.t1564]
logsource: {product: fencekernel, category: any}
detection:
  late: {Outlived: true}
  condition: late
level: medium
about: process
---
title: A job was scheduled
id: 5b0d7c1e-92a4-5f38-8c67-1e4f0a9d3b26
name: schedules-job
description: What is scheduled here runs later, outside any profile and with no tool call.
author: fencekernel
tags: [owasp.ast01, attack.persistence, attack.t1053]
logsource: {product: fencekernel, category: process_creation}
detection:
  scheduler: {Program: [crontab, at, batch]}
  only_looks: {CommandLine|re: ' (-l|-V|-h|--help)$'}
  service: {Program: systemctl, CommandLine|re: ' (enable|link) '}
  condition: (scheduler and not only_looks) or service
level: high
