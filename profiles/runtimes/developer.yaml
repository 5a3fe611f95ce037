summary: every system program, the installed toolchains, and what the work builds
includes: [build, c, go, rust, java, ruby, python, node, git, ssh, zsh]
read:
  - /{etc,proc,sys}/**
  - /{,dev/}
  - /var/{lib/dpkg,cache/man,cache/fontconfig}/**
  - ~/.{bashrc,bash_profile,bash_login,bash_logout,bash_aliases,profile,inputrc,editorconfig}
  - ~/.{tool-versions,python-version,ruby-version,node-version,nvmrc}
write:
  - /dev/ptmx
programs:
  - /{usr,opt,snap,nix/store,home/linuxbrew/.linuxbrew}/**
  - ~/{bin,.local/bin,go/bin,.npm-global,.bun/bin,.deno/bin}/**
  - ~/.{pyenv,nvm,fnm,nodenv,volta,goenv,asdf,pixi/bin,pixi/envs,conda/envs,linuxbrew}/**
  - ~/{miniconda3,miniforge3,anaconda3,mambaforge,micromamba}/**
  - ~/.local/share/{uv/python,uv/tools,pipx/venvs,pypoetry,fnm,mise,pnpm}/**
  - ~/.local/{pipx/venvs,lib/node_modules}/**
settings: [~/.config/mise/config.toml, ~/.condarc]
sets:
  # It would otherwise wait a minute for a lock that it may not take.
  PYENV_REHASH_TIMEOUT: "0"
path:
  - ~/.{pyenv,asdf,nodenv,goenv,local/share/mise}/shims
  - ~/.{pyenv,asdf,volta,deno,pixi}/bin
  - ~/.local/share/{pnpm,fnm/aliases/default/bin}
variables: [EDITOR, VISUAL, PAGER, CC, CXX, "GIT_AUTHOR_*", "GIT_COMMITTER_*"]
