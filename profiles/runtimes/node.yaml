summary: Node.js and its installed modules
selected_by: /node(js)?$
commands: [node]
read:
  - /usr/share/{nodejs,node_modules,javascript}/**
  - ${prefix}/lib/node_modules/**
  - /proc/*/{stat,statm}
  - /proc/version_signature
  - /sys/fs/cgroup/**/{memory.max,memory.high,memory.current,cpu.max}
map:
  - ${prefix}/lib/node_modules/**.node
  - ${workspace}/node_modules/**.node
