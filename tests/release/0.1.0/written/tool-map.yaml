schema: 1
unmapped_tool_policy: gate
tools:
  read_note: {kind: fs_read, resource_arg: path}
  move_note: {kind: fs_write, resource_arg: [source, destination]}
  download: [{kind: network, resource_arg: url}, {kind: fs_write, resource_arg: "file?"}]
  run: {kind: process_exec, resource_arg: command}
  get_token: {kind: secret}
  get_time: {kind: none}
