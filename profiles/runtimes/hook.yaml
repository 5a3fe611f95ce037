summary: fencekernel's hook and MCP proxy, and their records
selected_by: /fencekernel$
commands: [fencekernel]
read:
  - ${fencekernel}/**
  - ${prefix}/{pyvenv.cfg,bin/}
  - ${prefix}/lib/python3*/**
  # Python lists the folder of the script that it runs.
  - /usr/{,local/}bin{/}
  # The hook looks for the agent among its parent processes.
  - /proc/*/{stat,cmdline}
  - ~/.{gitconfig,config/git/config}
write:
  - ~/.local/state/fencekernel/**
map:
  - ${prefix}/lib/python3*/**
state:
  - ~/.local/state/fencekernel
