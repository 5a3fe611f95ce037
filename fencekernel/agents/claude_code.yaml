# Claude Code's folders and routine activity. AgentBehaviour describes each key.
folder: .claude
folder_variable: CLAUDE_CONFIG_DIR
moves_with_folder: [.claude.json]
skills_folder: .claude/skills
log_folders: [projects]
log_paths: ['/projects/[^/]+/[0-9a-f-]{36}\.jsonl$']
program_folders: [.claude/local]
volatile_names: ['(?<=/claude-)[0-9a-f]{4}(?=-cwd$)']
program: /claude(\.exe)?$|/claude/versions/[^/]+$|/@anthropic-ai/claude-code[^/]*/
wrapper: 'pwd -P >\| \S+-cwd'
rereads_operands: true
files:
  - ~/.claude/**
  - ~/.claude.json{,.*,.lock/**}
  - ~/.{cache/claude-cli-nodejs,config/anthropic,cache/claude}/**
  - ~/.local/{share,state}/claude/**
  - /tmp/claude-*{,/**}
  - /tmp/cc-socks*/**
credentials: ["~/.{claude/.credentials,claude}.json{,.*}", "~/.{claude/backups,config/anthropic}/**"]
logs: [~/.claude/projects/*/**.jsonl]
sourced: ["~/.claude/{shell-snapshots,session-env}/**"]
runs: [~/.claude/rm-guard/**]
maintains: ["~/.claude/{plugins,daemon,jobs,local}/**", "~/.claude/{remote-settings,daemon}.json", ~/.local/bin/claude*]
helpers: [git, git-remote-http, git-remote-https, gh, rg, ugrep, bfs, bash, zsh, sh, dash, env, id, which, ps,
          uname, bwrap, socat, locale, cat, grep, head, sed, awk, mawk, gawk, cut, tr, base64, rm, mv,
          run-parts, locale-check, lesspipe, dircolors]
