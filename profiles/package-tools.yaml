# How `init --agent` asks each package tool for its indexes. It names no host: the tools do.
#
# ask      commands whose output names an index. `pattern` finds its URL there.
# fetch    a small download. An index may keep its files on another host, which only a download shows.
# files    what the download needs in its empty folder. `copies` are the user's settings, copied there.
pip:
  programs: [pip3, pip]
  ask: [[config, list], [install, --help]]
  pattern: '(?:index-url|find-links)=''([^'']*)|Package\s+Index\s+\(default\s+([^)]+)'
  fetch: [download, --no-deps, --only-binary, ":all:", --no-cache-dir, --retries, "0", --disable-pip-version-check, six]
uv:
  programs: [uv]
  fetch: [pip, install, --no-cache, --no-deps, --only-binary, ":all:", --no-python-downloads, --target, ., six]
npm:
  programs: [npm]
  ask: [[config, list, --json]]
  pattern: '"(?:@[^"]+:)?registry": "([^"]+)'
  fetch: [pack, --ignore-scripts, --cache, ./cache, --fetch-retries, "0", --no-update-notifier, abbrev]
go:
  programs: [go]
  ask: [[env, GOPROXY, GOSUMDB]]
  pattern: '(https?://[^\s,|]+)|^([\w-]+\.[\w.-]+)'
cargo:
  programs: [cargo]
  fetch: [fetch, --config, net.retry=0]
  variables: {CARGO_HOME: .cargo}
  copies: [.cargo/config.toml, .cargo/config]
  files:
    Cargo.toml: |
      [package]
      name = "probe"
      version = "0.0.0"
      [lib]
      path = "Cargo.toml"
      [dependencies]
      cfg-if = "1"
gem:
  programs: [gem]
  ask: [[sources, --list]]
  pattern: '^(https?://\S+)'
maven:
  programs: [mvn]
  ask: [[--batch-mode, --offline, -Dmaven.repo.local=repository, "com.example:none:0:none"]]
  pattern: 'Cannot access \S+ \((https?://[^)]+)\)'
