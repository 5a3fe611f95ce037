title: A rule for auditd's own records
logsource: {product: linux, service: auditd}
detection:
  selection: {type: EXECVE}
  condition: selection
level: low
