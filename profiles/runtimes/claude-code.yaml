summary: Claude Code's own state and credentials
agent: true
selected_by: /claude(\.exe)?$|/claude/versions/[^/]+$|/@anthropic-ai/claude-code[^/]*/
commands: [claude, rg]
includes: [shell, coreutils, git, hook]
read:
  - ${package}/**
  - /etc/claude-code/**
  - /etc/machine-id
  - /proc/sys/kernel/arch
  - ~/.config/anthropic/**
  # The shells that it starts read the user's start-up files.
  - ~/.{bashrc,bash_profile,bash_login,bash_aliases,profile}
  - /proc/*/{stat,statm,status,uid_map,personality}
  - /sys/fs/cgroup/**/{memory.max,memory.high,memory.current,cpu.max}
write:
  - ~/.claude/**
  - ~/.claude.json{,.*}
  - ~/.claude.json.lock/**
  - ~/.cache/claude-cli-nodejs/**
  - /tmp/claude-*/**
  - /tmp/claude-*-cwd
  - /tmp/cc-socks*/**
  - /dev/ptmx
exempt:
  - ~/.claude/.credentials.json
  - ~/.claude.json
state:
  - ~/.claude
domains: [api.anthropic.com, claude.ai, platform.claude.com]
variables: [ANTHROPIC_*, CLAUDE_CODE_*, DISABLE_TELEMETRY, DISABLE_ERROR_REPORTING, DISABLE_AUTOUPDATER]
needs_one_of: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_CODE_OAUTH_TOKEN, CLAUDE_CODE_USE_BEDROCK,
               CLAUDE_CODE_USE_VERTEX, ~/.claude/.credentials.json]
own_sandbox: >-
  start claude with --settings '{"sandbox":{"enabled":false}}', and leave CLAUDE_CODE_SUBPROCESS_ENV_SCRUB unset
