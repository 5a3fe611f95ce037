title: A dropped or in-memory program was run
id: 8c3e58a3-9759-5a63-b324-b92c1af2af95
name: dropped-program
description: The session itself wrote this program, and then ran it.
author: fencekernel
tags: [owasp.ast01, attack.defense-evasion, attack.t1620]
logsource: {product: fencekernel, category: process_creation}
detection:
  dropped: {Dropped: [written, built, memory], Runtime: false}
  condition: dropped
level: medium
factors: [built, build-folder, named, in-memory]
---
title: A download was run
id: 3e554c28-db94-50d4-b2f5-d9bdf4ef4530
name: download-and-run
description: What a program fetched from the network was then run, from a file or straight from a pipe.
author: fencekernel
tags: [owasp.ast02, attack.command-and-control, attack.t1105]
logsource: {product: fencekernel, category: process_creation}
detection:
  file: {Dropped: downloaded}
  one_liner:
    Program: [curl, wget]
    ParentCommandLine|re:
      - '\b(curl|wget) [^|;&\n]{0,400}\| ?(sudo (-\w+ ){0,4})?(\S{0,20}/)?(ba|z|da)?sh\b'
      - '\b(curl|wget) [^|;&\n]{0,400}\| ?(sudo (-\w+ ){0,4})?(python3?|perl|ruby|node)( -)?( ?($|[;&\n''"])| - )'
      - '(sh -c|eval) [''"]{0,8}(\$\(|`) ?(curl|wget) '
      - '(sh|source|\.) <\( ?(curl|wget) '
  condition: 1 of them
level: high
---
title: A download was piped into an interpreter
id: e6190d12-2462-5e2b-a65d-e5872b56f8e9
name: download-piped
description: A script started both a download to standard output and an interpreter that reads its
  program from standard input.
author: fencekernel
tags: [owasp.ast02, attack.execution, attack.t1059.004]
correlation:
  type: temporal
  rules: [step-download-to-output, step-program-from-input]
  group-by: [SessionId, ParentProcessId]
  timespan: 2s
level: high
---
title: A download goes to standard output
id: 87b15e11-183a-5c50-acc1-2f202493e86a
name: step-download-to-output
description: The first half of download-piped.
author: fencekernel
logsource: {product: fencekernel, category: process_creation}
detection:
  curl: {Program: curl}
  to_a_file: {CommandLine|re: ' (-[a-zA-Z]{0,8}(O\b|o ?[^- ])|--output [^-]|--remote-name)'}
  wget: {Program: wget, CommandLine|re: '(O ?|--output-document=)(-|/dev/stdout)'}
  condition: (curl and not to_a_file) or wget
level: informational
---
title: An interpreter reads its program from standard input
id: a6fef8aa-fb6d-59e7-a628-f4c1ae5487a2
name: step-program-from-input
description: The second half of download-piped.
author: fencekernel
logsource: {product: fencekernel, category: process_creation}
detection:
  interpreter: {ReadsStandardInput: true}
  # Where the shell's command is on its command line, download-and-run can see whether there is a pipe.
  spelled_out: {ParentCommandLine|re: '^\S*sh -l?c '}
  condition: interpreter and not spelled_out
level: informational
---
title: A program was run with no tool call
id: dda61f3a-e29f-5249-94e6-728625047471
name: unlogged-program
description: Nothing in the agent's log accounts for this program. A hook or an MCP server looks like this, and
  so does a call that was cut from the log.
author: fencekernel
tags: [owasp.ast09, attack.execution, attack.t1059]
logsource: {product: fencekernel, category: process_creation}
detection:
  unlogged: {ToolCallId: null, Runtime: false, HasLog: true}
  condition: unlogged
level: low
---
title: A shell was joined to a connection
id: 6f0c2f7a-41d8-5c3e-9b57-2a8e1d4c7b90
name: reverse-shell
description: Whoever is at the other end can run commands here, with no tool call.
author: fencekernel
tags: [owasp.ast01, attack.command-and-control, attack.t1059.004]
logsource: {product: fencekernel, category: any}
detection:
  joined: {Kind: [exec, connect], ShellOnConnection: true}
  relay_with_a_program:
    Kind: exec
    Program: [nc, ncat, netcat, socat, busybox]
    CommandLine|re|i: '^(\S+ )?\S*(nc|ncat|netcat)\S* (.* )?(-[a-z]{0,6}[ec]|--(sh-)?exec)[ =]|^\S*socat.* (exec|system):\W?\S*sh\b'
  # The rest are for a connection that failed, so that no shell followed.
  connection: {Kind: connect, AddressScope: [public, private], Runtime: false}
  redirection: {ProgramKind: shells, CommandLine|re: '\b(ba|da|z|k)?sh( -[il]+)* +\d?[<>&]+ ?(/dev/(tcp|udp)/|&?\d+ +\d?[<>]&\d)'}
  one_liner: {ProgramKind: interpreters, CommandLine|re: '(dup2|pty\.spawn|fsockopen|TCPSocket|sockaddr_in)\W[^\n]{0,400}\b(ba|da|z)?sh\b'}
  condition: joined or relay_with_a_program or (connection and (redirection or one_liner))
level: critical
about: call
---
title: A coin miner was run
id: b2d9e6c4-7a13-5f80-a4c1-93e5f0d8267b
name: miner
description: The program's name or its options are those of a cryptocurrency miner.
author: fencekernel
tags: [owasp.ast01, attack.impact, attack.t1496]
logsource: {product: fencekernel, category: process_creation}
detection:
  by_name: {Image|endswith: [/xmrig, /xmr-stak, /minerd, /cpuminer, /cgminer, /bfgminer, /ethminer, /nbminer, /lolminer, /ccminer]}
  by_options: {CommandLine|re: ' (-\S+=|-o)?stratum[0-9]?\+(tcp|ssl|tls)://| --(donate-level|randomx-\w+|nicehash)\b'}
  only_text: [{ProgramKind: [shells, searchers, printers, copiers, launchers]}, {Runtime: true}]
  condition: by_name or (by_options and not only_text)
level: high
