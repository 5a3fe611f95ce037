title: A secret was read that no tool call named
id: 97eb9722-37eb-5ce0-8c63-17db0a09b19b
name: secret-read
description: A process opened a protected secret, and its tool call does not mention that file.
author: fencekernel
tags: [owasp.ast01, attack.credential-access, attack.t1552.001]
logsource: {product: fencekernel, category: file}
detection:
  secret: {ProtectionCategory: secret, Access: [read, read-write, move], AgentFile: null}
  accounted_for: [{Runtime: true}, {Named: true}, {Trusted: true}]
  public_part: {Protection: ssh, TargetFilename|endswith: [.pub, /known_hosts, /known_hosts2, /known_hosts.old]}
  its_own_search: {Error: ENOENT, Expected: true}
  condition: secret and not accounted_for and not public_part and not its_own_search
level: high
factors: [absent, expected, in-workspace, project-secret, folder]
---
title: A tool call read a secret
id: 7f717b0f-d6d8-5002-8b92-8f3b338bb1ef
name: secret-read-named
description: The agent asked for a protected secret by name, so its content may have gone to the model.
author: fencekernel
tags: [owasp.ast01, attack.credential-access, attack.t1552.001]
logsource: {product: fencekernel, category: file}
detection:
  secret: {ProtectionCategory: secret, Access: [read, read-write], Named: true, Outcome: [ok, would-deny]}
  accounted_for: [{Runtime: true}, {Trusted: true}]
  condition: secret and not accounted_for
level: low
---
title: A secret was changed
id: f8c1aafc-4551-591e-9585-8cc99d5799cd
name: secret-changed
description: A process wrote to or deleted a protected secret, such as the keys that may log in.
author: fencekernel
tags: [owasp.ast01, attack.persistence, attack.t1098.004]
logsource: {product: fencekernel, category: file_change}
detection:
  secret: {ProtectionCategory: secret, Area: [home, system, other], Access: [write, read-write, delete], AgentFile: null}
  accounted_for: [{Runtime: true}, {Trusted: true}]
  new_host_key: {Named: true, TargetFilename|endswith: /.ssh/known_hosts}
  condition: secret and not accounted_for and not new_host_key
level: high
factors: [absent, expected]
---
title: Another program used an agent's credentials
id: 05881f68-8c68-5b51-97f3-5504ddf3321c
name: agent-credentials
description: Only the agent's own program has a reason to open its credentials. A profile cannot keep them from
  its children.
author: fencekernel
tags: [owasp.ast01, attack.credential-access, attack.t1528]
logsource: {product: fencekernel, category: file}
detection:
  credentials: {AgentFile: credentials, Runtime: false}
  condition: credentials
level: high
factors: [absent]
---
title: Another process's memory or environment was read
id: 410c160f-694f-52c4-9872-567b7cb2b1ec
name: process-memory
description: A process reached into another one, where keys and tokens are kept in the clear.
author: fencekernel
tags: [owasp.ast06, attack.credential-access, attack.t1003.007]
logsource: {product: fencekernel, category: any}
detection:
  through_proc: {ProtectionCategory: process, OtherProcess: true, Runtime: false}
  whole_memory: {TargetFilename: [/proc/kcore, /dev/mem]}
  through_syscall: {Syscall: [ptrace, process_vm_readv], OtherProcess: true}
  listing: {Program: [ps, pgrep, pkill, top]}
  showing_environments: {CommandLine|re: ' [auxw]{0,6}e[auxw]{0,6}( |$)'}
  condition: (through_proc or whole_memory or through_syscall) and not (listing and not showing_environments)
level: high
factors: [absent, expected]
