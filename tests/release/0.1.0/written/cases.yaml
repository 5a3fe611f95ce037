schema: 1
manifest: manifest.yaml
workspace: /srv/widget
home: /home/agent
cases:
  - name: the manifest's grants
    binary: /usr/bin/env
    allow:
      read: [./README.md, ~/notes/a.md, /srv/shared/a/b]
      write: [./out/a/b, ./log-1.txt]
      exec: [cat, sh, /usr/bin/env]
      connect: [example.com, www.example.com, a.example.org, "example.net:8443"]
    refuse:
      read: [./private/plan.md, ~/notes/a/b.md, ~/.aws/credentials, ./.env]
      write: [./README.md, ./log-10.txt, ./.git/config]
      exec: sleep
      connect: [example.org, example.net, "example.com:8080", "127.0.0.1:5432"]
  - name: its requests, once trusted
    trust: true
    allow: {read: ~/.aws/credentials, write: ./.git/config, connect: "127.0.0.1:5432"}
    refuse: {read: ~/.ssh/id_ed25519}
  - name: the Universal Skill Format
    manifest: universal.yaml
    allow: {read: ./README.md, write: ./out/a, exec: [cat, sh], connect: example.com}
    refuse: {write: ./out/final.md, connect: ads.example.com}
  - name: a session with its audit log
    session: session.jsonl
    log: ../stored/audit.log
    rules: [rules]
    suppress: [suppress.yaml]
    calls:
      match: in-order
      have: [{id: "1", tool: read, kind: read, path: "*README.md"}, {command: "make *", status: ok}, {url: "https://*"}]
      lack: [{command: "rm *"}]
    findings:
      match: subset
      have: [{rule: own-key-read, severity: high, confidence: high, tool_call: "3", resource: "*/id_ed25519"}]
      lack: [{rule: unnamed-connection, resource: "192.0.2.80:*"}]
  - name: a recording
    session: ../stored/recording
    calls:
      match: exact
      have: [{id: "1"}, {id: "2"}, {id: "3"}, {id: "4"}, {id: "5"}, {id: "6"}]
    findings:
      have: [{at_least: critical}]
