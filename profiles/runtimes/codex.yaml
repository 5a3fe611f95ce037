summary: Codex's own state and credentials
agent: true
selected_by: /codex$|/@openai/codex[^/]*/bin/codex\.js$
commands: [codex, rg, getconf]
includes: [shell, coreutils, git, hook]
read:
  - ${package}/**
  - ${prefix}/codex-package.json
  - ${prefix}/codex-{resources,path}/**
  - ${package}/../codex-linux-*/**
  - /etc/codex/**
  # The shells that it starts read the user's start-up files.
  - ~/.{bashrc,bash_profile,bash_login,bash_aliases,profile}
  - /proc/*/{stat,statm,status}
  - /sys/fs/cgroup/**/{memory.max,memory.high,memory.current,cpu.max}
write:
  - ~/.codex/**
  - /var/tmp/etilqs_*
  - /dev/ptmx
execute:
  - ${prefix}/{bin/codex*,codex-path/rg}
  - ${package}/node_modules/@openai/codex-*/vendor/*/{bin/codex*,codex-path/rg}
  - ${package}/../codex-linux-*/vendor/*/{bin/codex*,codex-path/rg}
exempt:
  - ~/.codex/auth.json
  - ~/.codex/skills/.system/**
state:
  - ~/.codex
  - ~/.codex/skills
domains: [api.openai.com, auth.openai.com, chatgpt.com]
variables: [CODEX_API_KEY, OPENAI_API_KEY, OPENAI_BASE_URL]
needs_one_of: [CODEX_API_KEY, OPENAI_API_KEY, ~/.codex/auth.json]
own_sandbox: start codex with --sandbox danger-full-access
own_sandbox_files: ^/tmp/codex-daemon-
