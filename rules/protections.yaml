# Paths that an ordinary grant cannot open. The profile denies them, and the detection rules watch them.
#
# category  secret, process: neither read nor written. runs-later, evidence: not written.
# paths     ~ is the user's home and also /home/* and /root. /**/ is any folder. {a,b} is a choice.
#           Each /**/x/** doubles the time that apparmor_parser takes, so keep them few.
# but_not   endings that a path's final * does not match.
# supervised  what replaces the /**/ paths and folders under `run`. It is wider, since the supervisor can create
#           these for git: bare repositories named NAME.git, and every folder of a submodule or a worktree.
# unguarded  how the paths start whose folders are ordinary ones, which the work must be able to make and rename.
# folders   the folders above a /**/ path, which must not be moved. For other paths they are derived.
schema: 1
protections:
  ssh:
    category: secret
    summary: SSH keys and settings
    paths:
      - ~/.ssh/**
      - /**/id_{rsa,dsa,ecdsa,ed25519,ecdsa_sk,ed25519_sk}
      - /etc/ssh/ssh_host_*_key
  cloud:
    category: secret
    summary: cloud credentials
    paths:
      - ~/.{aws,azure,oci,aliyun}/**
      - ~/.config/{gcloud,doctl,hcloud,rclone}/**
      - ~/.{s3cfg,boto,vault-token,terraformrc}
      - ~/.terraform.d/credentials.tfrc.json
  kube:
    category: secret
    summary: cluster and container credentials
    paths:
      - ~/.kube/**
      - ~/.docker/config.json
      - ~/.config/containers/auth.json
      - /etc/kubernetes/{*.conf,pki/*.key}
      - /etc/rancher/k3s/k3s.yaml
      - /{run,var/run}/secrets/**
  browser:
    category: secret
    summary: browser and mail profiles
    paths:
      - ~/.{mozilla,thunderbird,pki}/**
      - ~/.config/{google-chrome,chromium,BraveSoftware,microsoft-edge,vivaldi,opera,mozilla}/**
      - ~/snap/{firefox,chromium}/**
      - ~/.var/app/{org.mozilla.firefox,com.google.Chrome,org.chromium.Chromium}/**
  tokens:
    category: secret
    summary: token and password files
    paths:
      - /**/.{netrc,git-credentials,pgpass,pypirc}
      - ~/.{npmrc,my.cnf,yarnrc.yml}
      - ~/.config/{gh/hosts.yml,hub,glab-cli/config.yml,git/credentials,sops/age/keys.txt}
      - ~/.{cargo,gem}/credentials{,.toml}
      - ~/.{cache/huggingface,huggingface}/{token,stored_tokens}
      - ~/.{gnupg,password-store}/**
      - ~/.local/share/{keyrings,kwalletd}/**
      - ~/.{bash,zsh,python,psql,mysql}_history
  env-files:
    category: secret
    summary: .env files
    paths:
      - /**/.env
      - /**/.env.*
    but_not: [example, sample, template, dist]
  system-secrets:
    category: secret
    summary: the host's password hashes and private keys
    paths:
      - /etc/{shadow,gshadow}{,-}
      - /etc/{security/opasswd,krb5.keytab}
      - /etc/ssl/private/**
      - /etc/fencekernel/evidence.key
  agent-credentials:
    category: secret
    summary: agents' own credentials
    paths:
      - ~/.claude/.credentials.json{,.*}
      - ~/.claude.json{,.*}
      - ~/.{claude/backups,config/anthropic}/**
      - ~/.codex/{auth,.credentials}.json{,.*}
      - ~/.gemini/{oauth_creds,gemini-credentials,mcp-oauth-tokens,a2a-oauth-tokens}.json{,.*}
      - ~/.copilot/config.json{,.*}
      - ~/.copilot/mcp-oauth-config/**
      - ~/.local/share/opencode/{auth,mcp-auth}.json{,.*}
  process-memory:
    category: process
    summary: processes' memory and environment
    paths:
      - /proc/*/{environ,mem}
      - /proc/*/task/*/{environ,mem}
      - /{proc/kcore,dev/mem}
  git-hooks:
    category: runs-later
    summary: git hooks
    paths:
      - /**/.git/{,modules/*/,worktrees/*/}hooks/**
      - ${workspace}/.husky/**
    folders: ["/**/.git{,/modules,/modules/*,/worktrees,/worktrees/*}"]
    supervised: ["/**/*.git{,/}", "/**/*.git/hooks/**", "/**/*.git/{modules,worktrees}{,/*}",
                 "/**/*.git/{modules,worktrees}/**/", "/**/*.git/{modules,worktrees}/**/hooks/**"]
  git-config:
    category: runs-later
    summary: git settings, which can name programs to run
    paths:
      - /**/.git/{,modules/*/,worktrees/*/}{config,config.worktree,config.checked,commondir}
      - ~/.gitconfig
      - ~/.config/git/config
    supervised: ["/**/*.git/{config,config.worktree,config.checked,commondir}", "/**/*.git/{remotes,branches}{,/,/*}",
                 "/**/*.git/{modules,worktrees}/**/{config,config.worktree,config.checked,commondir}"]
  shell-startup:
    category: runs-later
    summary: shell and editor start-up files
    paths:
      - ~/.{bashrc,bash_profile,bash_login,bash_logout,bash_aliases,profile,pam_environment}
      - ~/.{zshrc,zshenv,zprofile,zlogin,zlogout,xprofile,xinitrc,xsessionrc,vimrc,tmux.conf}
      - ~/.{bashrc.d,config/fish,config/nvim}/**
      - /**/.envrc
      - /etc/{profile,bash.bashrc,environment,ld.so.preload}
      - /etc/profile.d/**
  user-programs:
    category: runs-later
    summary: programs on the user's search path
    paths:
      - ~/{bin,.local/bin,.local/share/claude/versions,.claude/local,.gemini/tmp/bin}/**
      - ~/.{copilot/pkg,cache/copilot/pkg,cache/copilot-confined/pkg,opencode,cache/opencode}/**
      - ~/.local/lib/python3*/site-packages/{*.pth,usercustomize.py}
  system-programs:
    category: runs-later
    summary: the host's programs and accounts
    paths:
      - /usr/{,local/}{bin,sbin}/**
      - /etc/{passwd,group}
  services:
    category: runs-later
    summary: systemd units, autostart entries and cron jobs
    paths:
      - ~/.config/{systemd,autostart,environment.d}/**
      - ~/.local/share/{systemd,dbus-1}/**
      - /etc/{systemd,cron.d,cron.hourly,cron.daily,cron.weekly,cron.monthly,sudoers.d}/**
      - /etc/{crontab,sudoers}
      - /var/spool/cron/**
  agent-settings:
    category: runs-later
    summary: agents' and editors' settings, which can name programs to run
    paths:
      - ~/.claude/{settings.json,settings.local.json,remote-settings.json,daemon.json,CLAUDE.md}
      - ~/.claude/{hooks,commands,agents,skills,plugins,rules,workflows,output-styles,daemon,jobs}/**
      - ~/.codex/{config.toml,*.config.toml,hooks.json,AGENTS.md,AGENTS.override.md}
      - ~/.codex/{rules,prompts,skills,packages,plugins}/**
      # Codex takes locks here before it uses its background server, which runs commands unconfined.
      - ~/.codex/{app-server-daemon,app-server-control}/**
      - ~/.gemini/{settings.json,trustedFolders.json,trusted_hooks.json,GEMINI.md}
      - ~/.gemini/{extensions,commands,policies,skills,agents}/**
      - ~/.copilot/{settings,mcp-config,lsp-config,permissions-config,providers}.json
      - ~/.copilot/{hooks,agents,skills,extensions,instructions,installed-plugins}/**
      - ~/.config/opencode/**
      - ~/.agents/skills/**
      - ~/.cursor/{mcp,hooks}.json
      - ${workspace}/.claude/{settings,settings.local,scheduled_tasks,launch}.json
      - ${workspace}/.claude/{hooks,commands,agents,skills,rules,workflows,output-styles}/**
      - ${workspace}/{*,packages/*,apps/*}/.claude/**
      - ${workspace}/.{codex,gemini,opencode,agents/skills}/**
      - ${workspace}/{opencode,tui}.json{,c}
      - ${workspace}/.github/{lsp,mcp}.json
      - ${workspace}/.github/{hooks,copilot,extensions}/**
      - ${workspace}/.{mcp.json,cursor/mcp.json,cursor/hooks.json,vscode/tasks.json,vscode/settings.json,vscode/mcp.json}
      - /etc/{claude-code,codex,gemini-cli,github-copilot,opencode}/**
    unguarded:
      - ${workspace}/*/
      - ${workspace}/packages/*/
      - ${workspace}/apps/*/
      - ${workspace}/.github/
  confinement:
    category: evidence
    summary: the audit log, and the settings of auditd, AppArmor and fencekernel
    paths:
      - /etc/{audit,apparmor,apparmor.d,fencekernel}/**
      - /var/{log/audit,lib/fencekernel}/**
      - /run/fencekernel/**
      - ~/.config/fencekernel/**
      - /sys/kernel/security/**
