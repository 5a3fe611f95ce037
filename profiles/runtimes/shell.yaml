summary: a shell's start-up files and here-documents
selected_by: /(sh|bash|dash)$
commands: [sh, bash]
read:
  - /etc/profile.d/**
  - /etc/{profile,bash.bashrc,bash.bash_logout,inputrc}
write:
  - /tmp/sh-thd.*
