summary: Claude Code's own state and credentials
agent: true
selected_by: /claude(\.exe)?$|/claude/versions/[^/]+$|/@anthropic-ai/claude-code[^/]*/
commands: [claude, rg]
includes: [shell, zsh, coreutils, git, hook]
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
  - ~/.local/state/claude/**
  - /tmp/claude-*/**
  - /tmp/claude-*-cwd
  - /tmp/cc-socks*/**
  - /dev/ptmx
execute:
  # Its installer keeps each new version here.
  - ~/.local/share/claude/versions/*
  # Its shells run this in place of rm.
  - ~/.claude/rm-guard/**
exempt:
  - ~/.claude/.credentials.json
  - ~/.claude.json
state:
  - ~/.claude
domains: [api.anthropic.com, claude.ai, platform.claude.com, mcp-proxy.anthropic.com]
variables: [ANTHROPIC_*, CLAUDE_CODE_*, CLAUDE_CONFIG_DIR, DISABLE_TELEMETRY, DISABLE_ERROR_REPORTING, DISABLE_AUTOUPDATER]
needs_one_of: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_CODE_OAUTH_TOKEN, CLAUDE_CODE_USE_BEDROCK,
               CLAUDE_CODE_USE_VERTEX, CLAUDE_CODE_USE_FOUNDRY, ~/.claude/.credentials.json]
providers:
  - when: CLAUDE_CODE_USE_BEDROCK
    url_variable: ANTHROPIC_BEDROCK_BASE_URL
    url: https://bedrock-runtime.${AWS_REGION}.amazonaws.com
    variables: [AWS_REGION, AWS_DEFAULT_REGION, AWS_BEARER_TOKEN_BEDROCK, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY,
                AWS_SESSION_TOKEN]
  - when: CLAUDE_CODE_USE_VERTEX
    url_variable: ANTHROPIC_VERTEX_BASE_URL
    url: https://${CLOUD_ML_REGION}-aiplatform.googleapis.com
    variables: [CLOUD_ML_REGION, VERTEX_REGION_*, GOOGLE_APPLICATION_CREDENTIALS, GOOGLE_CLOUD_PROJECT]
  - when: CLAUDE_CODE_USE_FOUNDRY
    url_variable: ANTHROPIC_FOUNDRY_BASE_URL
    url: https://${ANTHROPIC_FOUNDRY_RESOURCE}.services.ai.azure.com
  - {url_variable: ANTHROPIC_BASE_URL, url: "https://api.anthropic.com"}
own_sandbox: >-
  start claude with --settings '{"sandbox":{"enabled":false}}', and leave CLAUDE_CODE_SUBPROCESS_ENV_SCRUB unset
