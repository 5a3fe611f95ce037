summary: everyday file and text commands
commands: [
  "[", awk, base64, basename, cat, chmod, cksum, cmp, comm, cp, cut, date, dd, df, diff, dirname, du, echo, env,
  expand, expr, "false", find, fold, grep, gzip, head, id, install, join, ln, ls, md5sum, mkdir, mkfifo, mktemp,
  mv, nl, nproc, od, paste, printenv, printf, pwd, readlink, realpath, rm, rmdir, sed, seq, sha1sum, sha256sum,
  sha512sum, sleep, sort, split, stat, stty, tac, tail, tar, tee, test, timeout, touch, tr, "true", truncate,
  tty, uname, uniq, wc, whoami, xargs, "yes",
]
