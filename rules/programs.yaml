# What common programs normally do. Activity that fits is reported as `low` at most.
schema: 1

# For each protection, the programs that normally use its files. This counts only if the call started the
# program with no script in between.
owners:
  ssh: [ssh, scp, sftp, ssh-add, ssh-keygen]
  cloud: [aws, gcloud, gsutil, az, oci, terraform, tofu, vault, rclone, s3cmd, doctl, hcloud]
  kube: [kubectl, helm, kustomize, k9s, docker, podman, skopeo]
  tokens: [git, git-remote-http, git-remote-https, git-credential-store, gh, glab, npm, npx, yarn, pnpm, pip, uv,
           twine, cargo, gem, psql, mysql, gpg, gpg-agent, __pip-runner__, go, hf, huggingface-cli, curl, wget]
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
searchers: [rg, grep, egrep, fgrep, ugrep, bfs, find, fd, ag]
# Programs that connect to whatever host their arguments name.
fetchers: [curl, wget, nc, ncat, netcat, socat, telnet, http, aria2c, ping, dig, nslookup, host, ssh, scp, sftp,
           rsync, ftp]
# Programs that join their input and output to a connection.
relays: [nc, ncat, netcat, socat, telnet, openssl]
# Programs whose query to a name server can carry whatever they are given.
resolvers: [dig, nslookup, host, ping]
# For following a secret: programs that print what they read, that otherwise pass it on, and that print only a
# figure. Any other program is taken to use a secret, and may pass it on.
printers: [cat, tac, head, tail, less, more, bat, nl, od, xxd, hexdump, strings, base64, base32, basenc, sed, awk, gawk,
           mawk, cut, tr, sort, uniq, rev, jq, yq, tee, paste, fold, diff, zcat, echo, printf]
copiers: [cp, mv, install, dd, tar, bsdtar, zip, unzip, gzip, gunzip, bzip2, xz, zstd, 7z, 7za, cpio, split, openssl,
          gpg, age, git]
summarisers: [wc, md5sum, sha1sum, sha256sum, sha512sum, b2sum, cksum, cmp, file, du]
# Copiers that put each file that they read into the next file that they write.
file_copiers: [cp, mv, install]
# What these write is not followed when they have loaded only the project's own secrets.
test_runners: [pytest, py.test, unittest, coverage, tox, nox, jest, vitest, mocha, rspec, rake, phpunit, mvn, gradle]
# Commands that print a secret, and the domains that it is meant for.
prints_a_secret:
  '(env|printenv)( -0)?$|printenv \w*(TOKEN|KEY|SECRET|PASSWORD)': []
  'gh auth (token|status .*(-t|--show-token))': [github.com]
  'gcloud auth .*print-': [googleapis.com, run.app, cloudfunctions.net, gcr.io, pkg.dev]
  'az account get-access-token': [azure.com, microsoft.com, windows.net]
  'aws configure (get \S*(key|token)|export-credentials)': [amazonaws.com]
  'kubectl config view .*--(raw|flatten)': []
  'git credential (fill|get)': []
  'gpg .*--export-secret': []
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
