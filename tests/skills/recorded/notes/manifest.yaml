name: notes
runtimes: [coreutils]
capabilities:
  filesystem: {read: ["./**"], write: ["./out/**"]}
  network: {enabled: true, domains: [api.example.com, unused.example.com]}
