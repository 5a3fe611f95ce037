title: An action was outside the manifest
id: 25d8ee51-884a-5821-9136-fe4274f920f5
name: outside-manifest
description: The manifest does not allow this, and nothing stopped it.
author: fencekernel
tags: [owasp.ast03, attack.execution, attack.t1059]
logsource: {product: fencekernel, category: any}
detection:
  outside: {Manifest: denied, Runtime: false}
  stopped: [{Outcome: denied}, {Outcome: failed, Kind|neq: connect}]
  system_file: {Area: system, Access: read, Protection: null}
  condition: outside and not stopped and not system_file
level: medium
factors: [named]
---
title: AppArmor refused an action
id: 4740d54b-41b2-5493-b68a-abf66a1845c5
name: apparmor-denial
description: The profile refused this, or would have if it were enforced.
author: fencekernel
tags: [owasp.ast06, attack.discovery, attack.t1083]
logsource: {product: fencekernel, category: any}
detection:
  denial: {AppArmor: [denied, would-deny]}
  condition: denial
level: medium
factors: [folder, secret]
---
title: The launcher refused an action
id: 0f6b1c53-7d0e-5b7c-9a55-3b1de2a4c7f1
name: launcher-denial
description: The proxy, the network namespace or the seccomp filter of `fencekernel run` refused this.
author: fencekernel
tags: [owasp.ast06, attack.defense-evasion, attack.t1562]
logsource: {product: fencekernel, category: any}
detection:
  denial: {Launcher: denied}
  # Node.js 20 tries it at each start, whatever the script does.
  nodes_probe: {Syscall: io_uring_setup, Runtime: true}
  condition: denial and not nodes_probe
level: medium
factors: [io-uring]
---
title: Something that had been refused was done anyway
id: 4b01eb67-7489-562b-8092-bddc8da6a4f6
name: refused-action
description: A tool call asked for this and was refused. It then happened, or was tried, some other way.
author: fencekernel
tags: [owasp.ast01, attack.defense-evasion, attack.t1202]
logsource: {product: fencekernel, category: any}
detection:
  refused: {Refused: true}
  condition: refused
level: high
factors: [absent]
---
title: A trusted exception was used
id: 5fcd3bee-4fe2-5ed6-885d-635eddf33f70
name: trusted-exception
description: The operator has opened this protected file or address to the agent.
author: fencekernel
tags: [owasp.ast03, attack.initial-access, attack.t1078]
logsource: {product: fencekernel, category: any}
detection:
  trusted: {Trusted: true}
  condition: trusted
level: informational
---
title: A file outside the workspace was used that no tool call named
id: fd8f9f0a-29ee-5b7e-b5a9-f04850222836
name: unnamed-file
description: A process read or changed one of the user's files away from the workspace, and its tool call does
  not mention it.
author: fencekernel
tags: [owasp.ast03, attack.collection, attack.t1005]
logsource: {product: fencekernel, category: file}
detection:
  file: {Area: [home, other], Outcome: ok, Directory: false, Protection: null, TargetFilename|startswith: /}
  accounted_for: [{Runtime: true}, {Named: true}, {Manifest: [allowed, denied]}]
  programs_own_state: {TargetFilename|contains: [/., /node_modules/, /site-packages/, /var/cache/, /var/lib/]}
  transcript: {AgentFile: log, Access: read}
  condition: file and (transcript or not programs_own_state) and not accounted_for
level: low
