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
  - ~/.claude/**
  # The shells that it starts read the user's start-up files.
  - ~/.{bashrc,bash_profile,bash_login,bash_aliases,profile}
  - /proc/*/{stat,statm,status,uid_map,personality}
  - /sys/fs/cgroup/**/{memory.max,memory.high,memory.current,cpu.max}
write:
  # Its shells write these, and its later shells read them.
  - ~/.claude/{shell-snapshots,session-env}/**
  - /tmp/claude-*/**
  - /tmp/claude-*-cwd
  - /tmp/cc-socks*/**
  - /dev/ptmx
own:
  - ~/.claude/.credentials.json*
  - ~/.claude.json
  - ~/.claude.json.*
  - ~/.claude.json.lock/**
  - ~/.config/anthropic/**
  - ~/.claude/{history.jsonl,stats-cache.json,policy-limits.json,mcp-needs-auth-cache.json,.last-,.deep-link-}*
  - ~/.claude/{.oauth_refresh,history.jsonl}.lock/**
  - ~/.claude/projects/**.jsonl
  - ~/.claude/{backups,cache,debug,file-history,ide,paste-cache,sessions,statsig,telemetry,usage-data}/**
  - ~/.cache/claude-cli-nodejs/**
  - ~/.local/state/claude/**
own_readable:
  # It hands long tool results and images to its tools as files.
  - ~/.claude/{projects,plans,tasks,teams,todos,agent-memory,image-cache,rm-guard}/**
own_programs:
  # Its installer keeps each new version here.
  - ~/.local/share/claude/versions/*
execute:
  # Its shells run this in place of rm.
  - ~/.claude/rm-guard/**
exempt:
  - ~/.claude/.credentials.json*
  - ~/.claude.json
  - ~/.claude.json.*
  - ~/.{claude/backups,config/anthropic}/**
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
url_settings: {~/.claude/settings.json: ANTHROPIC_BASE_URL}
own_sandbox: >-
  start claude with --settings '{"sandbox":{"enabled":false}}', and leave CLAUDE_CODE_SUBPROCESS_ENV_SCRUB unset
