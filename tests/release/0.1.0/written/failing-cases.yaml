schema: 1
cases:
  - name: a key can be read
    manifest: manifest.yaml
    allow: {read: ~/.ssh/id_ed25519}
