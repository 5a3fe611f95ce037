name: broad
capabilities: {filesystem: {write: "/**"}}
