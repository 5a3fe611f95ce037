summary: the Rust toolchain
includes: [c, git]
commands: [cargo, rustc, rustdoc, rustfmt, cargo-fmt, cargo-clippy, clippy-driver]
read:
  - /usr/share/cargo/**
programs:
  - ~/.rustup/**
  - ~/.cargo/bin/**
caches: {CARGO_HOME: .cargo}
sets:
  # Its library for git would write a file among the hooks.
  CARGO_CARGO_NEW_VCS: none
settings: [~/.cargo/config.toml, ~/.cargo/config, ~/.cargo/env]
path: ["${cache}/.cargo/bin"]
variables: [RUSTUP_TOOLCHAIN]
