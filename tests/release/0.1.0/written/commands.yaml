# Commands whose exit status and JSON are kept in ../outputs/NAME.json. They run in the release's folder.
# `keep: all` keeps every item of each list. Otherwise only the items that bring a new key are kept.
# With `keep: status` the output is not JSON, and only the status is kept.
# `input` is a file for standard input, and `call` a hook's event, tool and path. STATE is an empty folder.
# `unordered` names a list whose order may change.
events: {run: events stored/audit.log}
events-rare-keys: {run: events written/rare-keys.jsonl, keep: all}
events-ebpf: {run: events stored/ebpf-stream.jsonl, keep: all}
sessions: {run: sessions written/session.jsonl stored/hook-sealed stored/hook-open stored/mcp-record stored/guard-record --format json, keep: all}
correlate-json: {run: correlate written/session.jsonl stored/audit.log --manifest written/manifest.yaml --home /home/agent --rules written/rules --suppress written/suppress.yaml --format json --fail-on critical, keep: all}
correlate-events: {run: telemetry correlate written/session.jsonl stored/ebpf-stream.jsonl --format events}
correlate-ocsf: {run: correlate written/session.jsonl stored/audit.log --suppress written/suppress.yaml --format ocsf}
correlate-sarif: {run: correlate written/session.jsonl stored/ebpf-stream.jsonl --suppress written/suppress.yaml --format sarif}
correlate-unseen: {run: correlate written/session.jsonl written/rare-keys.jsonl, keep: status}
tail: {run: tail - --session written/session.jsonl --format json, input: stored/tail-state/before.log}
report-json: {run: report stored/recording --format json, keep: all}
report-events: {run: report stored/recording --format events, keep: all}
diff: {run: diff stored/crashed stored/recording --format json --exit-code}
verify-intact: {run: evidence verify stored/recording --key stored/evidence.pub --format json}
verify-crashed: {run: evidence verify stored/crashed --key stored/evidence.pub --format json}
verify-signed-later: {run: evidence verify stored/hook-sealed --key stored/evidence.pub --format json}
verify-unsigned: {run: evidence verify stored/mcp-record --key stored/evidence.pub --format json}
explain-allowed: {run: explain written/manifest.yaml connect example.com --format json}
explain-denied: {run: explain written/manifest.yaml read ~/.ssh/id_ed25519 --home /home/agent --format json}
inspect: {run: inspect written/skills --format json, keep: all}
test-passed: {run: test written/cases.yaml --format json, keep: all}
test-failed: {run: test written/failing-cases.yaml --format json}
rules-list: {run: rules list written/unsupported.yml --format json, keep: all, unordered: rules}
rules-unsupported: {run: rules check written/unsupported.yml, keep: status}
check-strict: {run: check written/broad.yaml --strict, keep: status}
missing-file: {run: events missing.log, keep: status}
bad-usage: {run: events --no-such-flag, keep: status}
run-bad-manifest: {run: run missing.yaml -- true, keep: status}
hook-bad-input: {run: hook --manifest written/manifest.yaml, input: written/broad.yaml, keep: status}
hook-ask: {run: hook --manifest written/manifest.yaml --home /home/agent --workspace /srv/widget --state-dir STATE --agent claude-code, call: [PreToolUse, Write, /srv/widget/README.md]}
hook-deny: {run: hook --manifest written/manifest.yaml --home /home/agent --workspace /srv/widget --state-dir STATE --binary /usr/bin/env --trust, call: [PreToolUse, Read, /home/agent/.ssh/id_ed25519]}
hook-observe: {run: hook --manifest written/manifest.yaml --home /home/agent --workspace /srv/widget --state-dir STATE --observe, call: [PreToolUse, Read, /home/agent/.ssh/id_ed25519]}
