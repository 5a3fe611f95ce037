summary: Codex's own state and credentials
agent: true
selected_by: /codex$|/@openai/codex[^/]*/bin/codex\.js$
commands: [codex, rg, getconf]
includes: [shell, zsh, coreutils, git, hook]
read:
  - ${package}/**
  - ${prefix}/codex-package.json
  - ${prefix}/codex-{resources,path}/**
  - ${package}/../codex-linux-*/**
  - /etc/codex/**
  - ~/.{codex,agents/skills}/**
  # The shells that it starts read the user's start-up files.
  - ~/.{bashrc,bash_profile,bash_login,bash_aliases,profile}
  - /proc/*/{stat,statm,status}
  - /sys/fs/cgroup/**/{memory.max,memory.high,memory.current,cpu.max}
write:
  - /var/tmp/etilqs_*
  # It can give a command a terminal.
  - /dev/{ptmx,pts/*}
own:
  - ~/.codex/{auth.json,.credentials.json,history.jsonl,session_index.jsonl,models_cache.json,version.json}*
  - ~/.codex/{installation_id,.*_migration,.tmp??????,*.sqlite*,*.lock}
  - ~/.codex/{sessions,archived_sessions,log,cache,thread-writer-locks,tui-thread-reference-capabilities}/**
own_readable:
  - ~/.codex/{tmp,shell_snapshots,memories,generated_images}/**
  - ~/.codex/skills/.system/**
own_programs:
  # Its installer keeps each new version here.
  - ~/.codex/packages/standalone/releases/*/{codex,bin/codex*}
  - ${prefix}/bin/codex*
  - ${package}/node_modules/@openai/codex-*/vendor/*/bin/codex*
  - ${package}/../codex-linux-*/vendor/*/bin/codex*
execute:
  - ~/.codex/packages/standalone/releases/*/codex-path/rg
  - ${prefix}/codex-path/rg
  - ${package}/node_modules/@openai/codex-*/vendor/*/codex-path/rg
  - ${package}/../codex-linux-*/vendor/*/codex-path/rg
# These keep it from its shared background server, as --no-daemon does. Older versions lack that flag.
arguments: [-c, features.daemon_auto_start=false, -c, check_for_update_on_startup=false]
exempt:
  - ~/.codex/{auth.json,.credentials.json}*
  - ~/.codex/skills/.system/**
state:
  - ~/.codex
  - ~/.codex/skills
domains: [api.openai.com, auth.openai.com, chatgpt.com]
variables: [CODEX_API_KEY, CODEX_ACCESS_TOKEN, CODEX_CA_CERTIFICATE, CODEX_HOME, OPENAI_API_KEY, OPENAI_BASE_URL]
needs_one_of: [CODEX_API_KEY, CODEX_ACCESS_TOKEN, OPENAI_API_KEY, ~/.codex/auth.json]
providers:
  - {url_variable: OPENAI_BASE_URL, url: "https://api.openai.com"}
url_settings: {~/.codex/config.toml: base_url}
url_arguments:
  CODEX_API_KEY: [-c, 'openai_base_url="${url}"']
own_sandbox: start codex with --sandbox danger-full-access
own_sandbox_files: ^/tmp/codex-daemon-
