schema: 1
suppress:
  - rule: unnamed-connection
    resource: "192.0.2.80:*"
    program: "*python3*"
    session: run-*
    reason: Our package mirror
    expires: 2999-12-31
  - rule: secret-read
    reason: This one has expired
    expires: 2020-01-01
