name: universal
version: "2.0"
platforms: [claude]
author: {name: Example Corp}
permissions:
  files:
    read: ["./**"]
    write: ["./out/**"]
    deny_write: [./out/final.md]
  network:
    allow: [example.com]
    deny: [ads.example.com]
  shell: true
  tools: [read_file]
requires:
  binaries: [cat]
  min_runtime_version: "1.0"
risk_tier: L1
scan_status: {result: pass}
signature: "ed25519:unchecked"
content_hash: "sha256:unchecked"
changelog: [{version: "2.0"}]
