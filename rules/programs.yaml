# What common programs normally do. Activity that fits is reported as `low` at most.
schema: 1

# For each protection, the programs that normally use its files. This counts only if the call started the
# program with no script in between.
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
# Programs that normally connect to other hosts, often ones named in their own configuration.
network_clients: [git, ssh, scp, rsync, gh, glab, pip, __pip-runner__, uv, poetry, npm, npx, yarn, pnpm, cargo, go, gem, bundle,
                  mvn, gradle, apt, apt-get, docker, podman, systemctl, busctl, kubectl, helm, aws, gcloud, az, terraform]
# Programs that write other programs, as a build or an install does.
builders: [ld, ld.bfd, ld.gold, ld.lld, lld, mold, collect2, cc, gcc, g++, clang, rustc, cargo, go, link, make, cmake,
           ninja, configure, pip, uv, venv, virtualenv, ensurepip, poetry, npm, npx, yarn, pnpm, gem, bundle, git,
           dpkg]
# Programs that only start another program.
launchers: [env, timeout, time, nice, nohup, setsid, sudo, xargs, stdbuf, bwrap, codex, gpg, __pip-runner__]
# Programs that leave a helper running after they return.
lingerers: [git, gpg-agent, ssh-agent, gradle, sccache]
# Programs that look at every process.
process_listers: [ps, pgrep, pkill, top, pidof, lsof, fuser, ss]
# Programs that search whole folders.
searchers: [rg, grep, ugrep, bfs, find, fd, ag]
# Programs that connect to whatever host their arguments name.
fetchers: [curl, wget, nc, ncat, netcat, socat, telnet, http, aria2c, ping, dig, ssh, scp]
shells: [sh, bash, dash, zsh, ash, ksh, fish, busybox]
interpreters: [python, perl, ruby, node, nodejs, php, lua]
# Programs that become the parent of orphaned processes, as init does.
subreapers: [systemd, init, tini, dumb-init, docker-init, catatonit, conmon, bwrap, containerd-shim-runc-v2]
# Files that programs routinely try to open, and work without.
incidental:
  - /**/__pycache__/**
  - /**/.pytest_cache/**
  - /{proc,sys}/**
  # Only reading these is routine. A write is covered by the file's protection.
  - ~/.{bashrc,bash_profile,bash_login,profile,zshenv}
  - /etc/{profile,bash.bashrc}
  - /etc/profile.d/**
  - /dev/{tty,null,pts/*}
  - /{run,var/run}/{nscd,systemd/userdb}/**
  - ~/.config/go{,/telemetry/**}
  - ~/.zcompdump*
  - /var/cache/man/**
  - ~/.{pyenv,rbenv,nodenv,goenv}/shims/.*-shim
# Session formats whose own process connects to no model, so its connections are not routine.
without_a_model: [skillfence, mcp-server]
