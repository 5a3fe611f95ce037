summary: git's own helpers, templates and settings
selected_by: /git$
commands: [git]
read:
  - /etc/{gitconfig,gitattributes,mailname}
  - /usr/share/git-core/**
  - ${prefix}/share/git-core/**
  - ~/.gitconfig
  - ~/.config/git/{config,ignore,attributes}
execute:
  # Not the whole folder: it also holds servers, and helpers that print stored passwords.
  - /usr/{lib,libexec}/git-core/git{,-remote-http}
  - ${prefix}/libexec/git-core/git{,-remote-http,-remote-https}
