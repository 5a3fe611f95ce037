summary: what a build makes, and this workspace's own caches
includes: [shell, coreutils]
commands: [make]
read:
  - /proc/sys/**
  - /proc/*/{stat,statm,status,limits}
  - /sys/fs/cgroup/**
write:
  - ${cache}/**
runs_built: true
caches:
  XDG_CACHE_HOME: .cache
  npm_config_cache: .npm
  npm_config_userconfig: .npmrc
  PNPM_HOME: .local/share/pnpm
  YARN_GLOBAL_FOLDER: .yarn/berry
  BUN_INSTALL_CACHE_DIR: .bun/install/cache
  UV_TOOL_DIR: .local/share/uv/tools
sets:
  # A hard link out of the cache would be refused.
  UV_LINK_MODE: copy
settings:
  - ~/.{config/pip,pip}/pip.conf
  - ~/.config/uv/uv.toml
variables: [PIP_INDEX_URL, PIP_EXTRA_INDEX_URL, PIP_CERT, UV_INDEX_URL, UV_DEFAULT_INDEX, NPM_CONFIG_REGISTRY,
            npm_config_registry]
