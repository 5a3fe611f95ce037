summary: the Go toolchain
includes: [c, git]
commands: [go, gofmt]
read:
  - /usr/share/{go,go-*}/**
  - /usr/local/go/**
  - ~/sdk/go*/**
execute:
  - /usr/lib/go{,-*}/{bin,pkg/tool}/**
  - /usr/local/go/{bin,pkg/tool}/**
  - ~/sdk/go*/{bin,pkg/tool}/**
caches: {GOPATH: go}
settings: [~/.config/go/env]
path: [/usr/local/go/bin, "${cache}/go/bin"]
variables: [GOPROXY, GOSUMDB, GOPRIVATE, GONOPROXY, GONOSUMDB, GOFLAGS, GOTOOLCHAIN]
