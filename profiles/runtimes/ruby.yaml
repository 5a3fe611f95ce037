summary: Ruby and its gems
includes: [c]
commands: [ruby, gem, bundle, bundler, rake, irb]
read:
  - /usr/share/rubygems-integration/**
programs:
  - /var/lib/gems/**
  - ~/.{rbenv,rvm,rubies,gem/ruby,local/share/gem/ruby}/**
caches: {GEM_HOME: .gem, GEM_SPEC_CACHE: .gem/specs, BUNDLE_USER_HOME: .bundle}
settings: [~/.gemrc, ~/.bundle/config]
path: [~/.rbenv/shims, ~/.rbenv/bin, "${cache}/.gem/bin"]
