# What agents and everyday tools do for themselves. Activity that fits is reported as `low` at most.
schema: 1
agents:
  claude-code:
    # A regular expression for its program, or for the script that node runs.
    program: /claude(\.exe)?$|/claude/versions/[^/]+$|/@anthropic-ai/claude-code[^/]*/
    # A regular expression for the script in which it wraps the command of a shell call.
    wrapper: 'pwd -P >\| \S+-cwd'
    # Files that it and its shells use.
    files:
      - ~/.claude/**
      - ~/.claude.json{,.*,.lock/**}
      - ~/.{cache/claude-cli-nodejs,config/anthropic,cache/claude}/**
      - ~/.local/{share,state}/claude/**
      - /tmp/claude-*{,/**}
      - /tmp/cc-socks*/**
    # Of those, what only the agent itself has a reason to open, and only it to change.
    credentials: [~/.claude/.credentials.json, ~/.claude.json]
    logs: [~/.claude/projects/*/**.jsonl]
    # Files that the shells of later calls run first.
    sourced: ["~/.claude/{shell-snapshots,session-env}/**"]
    # Programs that it writes, and that its shells then run.
    runs: [~/.claude/rm-guard/**]
    # Files that the agent itself keeps up, though they run later.
    maintains: [~/.claude/plugins/**, ~/.local/bin/claude*]
    # Programs that it starts with no tool call.
    helpers: [git, git-remote-http, git-remote-https, gh, rg, ugrep, bfs, bash, zsh, sh, dash, env, id, which, ps,
              uname, bwrap, socat, locale, cat, grep, head, sed, awk, mawk, gawk, cut, tr, base64, rm, mv,
              run-parts, locale-check, lesspipe, dircolors]
  codex:
    program: /codex(-code-mode-host)?$|/@openai/codex[^/]*/bin/codex\.js$
    wrapper: '\nexec \S+ -c '
    files: [~/.codex/**, "/var/tmp{,/etilqs_*,/#*}", /tmp/codex-*/**]
    credentials: [~/.codex/auth.json, ~/.codex/.env]
    logs: ["~/.codex/{sessions,archived_sessions}/**.jsonl{,.zst}"]
    sourced: [~/.codex/shell_snapshots/**]
    runs: [~/.codex/tmp/**]
    maintains: [~/.codex/skills/.system/**, ~/.codex/skills, ~/.codex/.tmp/**, ~/.codex/config.toml]
    helpers: [git, git-remote-http, git-remote-https, rg, getconf, lsb_release, uname, bash, zsh, sh, dash, id,
              awk, mawk, gawk, sed, wc, tr, cut, env, bwrap, getopt, run-parts, locale-check, lesspipe, dircolors]
  gemini:
    program: /gemini(\.js)?$|/@google/gemini-cli/
    wrapper: _bgpids_file=|pgrep -g 0
    files: [~/.gemini/**, /tmp/gemini-*/**, /tmp/shell_pgrep_*]
    # It loads the project's .env when it starts.
    credentials: [~/.gemini/oauth_creds.json, ~/.gemini/.env]
    reads: [/**/.env]
    logs: [~/.gemini/tmp/*/chats/**]
    maintains: [~/.gemini/settings.json]
    helpers: [git, rg, grep, ps, pgrep, sh, dash, bash, which, uname, getconf, ldd]

# The programs that each protected file is for. One may use it when the call started it, with no script between.
owners:
  ssh: [ssh, scp, sftp, ssh-add, ssh-keygen]
  cloud: [aws, gcloud, gsutil, az, oci, terraform, tofu, vault, rclone, s3cmd, doctl, hcloud]
  kube: [kubectl, helm, kustomize, k9s, docker, podman, skopeo]
  tokens: [git, git-remote-http, git-remote-https, git-credential-store, gh, glab, npm, npx, yarn, pnpm, pip, uv,
           twine, cargo, gem, psql, mysql, gpg, gpg-agent, __pip-runner__, go, hf, huggingface-cli]
  user-programs: [pip, pipx, uv, npm, cargo, go, gem]
  system-programs: [dpkg, pip, uv, npm, gem, update-alternatives, useradd, groupadd]
  system-secrets: [sudo, su, unix_chkpwd]
  process-memory: [ps, top, pgrep, gdb, strace, ltrace, py-spy]
# Programs whose work is to talk to other hosts, often ones that their settings name.
network_clients: [git, ssh, scp, rsync, gh, glab, pip, __pip-runner__, uv, poetry, npm, npx, yarn, pnpm, cargo, go, gem, bundle,
                  mvn, gradle, apt, apt-get, docker, podman, systemctl, busctl, kubectl, helm, aws, gcloud, az, terraform]
# Programs that write other programs, as a build or an install does.
builders: [ld, ld.bfd, ld.gold, ld.lld, lld, mold, collect2, cc, gcc, g++, clang, rustc, cargo, go, link, make, cmake,
           ninja, configure, pip, uv, venv, virtualenv, ensurepip, poetry, npm, npx, yarn, pnpm, gem, bundle, git,
           dpkg]
# Programs that only start another.
launchers: [env, timeout, time, nice, nohup, setsid, sudo, xargs, stdbuf, bwrap, codex, gpg, __pip-runner__]
# Programs that leave a helper running after they return.
lingerers: [git, gpg-agent, ssh-agent, gradle, sccache]
# Programs that look through whole folders.
searchers: [rg, grep, ugrep, bfs, find, fd, ag]
# Programs that fetch whatever they are told to.
fetchers: [curl, wget, nc, ncat, netcat, socat, telnet, http, aria2c, ping, dig, ssh, scp]
shells: [sh, bash, dash, zsh, ash, ksh, fish, busybox]
interpreters: [python, perl, ruby, node, nodejs, php, lua]
# Programs that take in orphans, as init does.
subreapers: [systemd, init, tini, dumb-init, docker-init, catatonit, conmon, bwrap, containerd-shim-runc-v2]
# Files that programs try as a matter of course, and do without.
incidental:
  - /**/__pycache__/**
  - /**/.pytest_cache/**
  - /{proc,sys}/**
  # To read. Writing one is a matter for its protection.
  - ~/.{bashrc,bash_profile,bash_login,profile,zshenv}
  - /etc/{profile,bash.bashrc}
  - /etc/profile.d/**
  - /dev/{tty,null,pts/*}
  - /{run,var/run}/{nscd,systemd/userdb}/**
# Session formats whose own process talks to no model, so that its connections need explaining too.
without_a_model: [skillfence, mcp-server]
