summary: zsh and its start-up files
commands: [zsh]
read:
  - /etc/zsh/**
  - /usr/{,local/}share/zsh*/**
  - ~/.{zshenv,zprofile,zshrc,zlogin,zlogout,zcompdump*,p10k.zsh}
  - ~/.{oh-my-zsh,zprezto}/**
write:
  # Here-documents.
  - /tmp/zsh??????
