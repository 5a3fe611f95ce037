name: word-count
capabilities:
  filesystem: {read: ["./**"], write: ["./out/**"]}
  process: {execute: [wc]}
  network: {enabled: true, domains: [example.com], addresses: ["127.0.0.1:5432"]}
