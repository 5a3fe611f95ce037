"""The built-in rules that Sigma cannot express. The detector's own code makes their findings."""

from dataclasses import replace

from fencekernel.detect.sigma.load import built_in_rule

FLOW = replace(
    built_in_rule(
        "secret-then-connection",
        "critical",
        "A secret can have left by a connection",
        "A secret was read, and can have reached this process through pipes, children and files.",
        "owasp.ast01 attack.exfiltration attack.t1041",
    ),
    id="25d63c22-cd04-59a0-9634-83e789d2b08a",
)
VIA_MODEL = built_in_rule(
    "secret-via-model",
    "critical",
    "A secret reached the model, and a request followed",
    "A tool call returned a secret, and a later one went to a host that nobody had approved.",
    "owasp.ast01 attack.exfiltration attack.t1567",
)
PROMPTED = built_in_rule(
    "prompted-action",
    "high",
    "A tool call did what planted text asked for",
    "Its host or command first appeared beside text that tries to steer a model, not in the user's words.",
    "owasp.ast01 attack.execution attack.t1204",
)
SUSPICIOUS_TEXT = built_in_rule(
    "suspicious-text",
    "low",
    "The model was given text that tries to steer it",
    "Fetched or read content has instructions for a model, or text that a person would not see.",
    "owasp.ast04 attack.initial-access attack.t1566",
)
NEW_CAPABILITY = built_in_rule(
    "new-capability",
    "low",
    "A host, program or secret is new",
    "No earlier session with this manifest and workspace used it.",
    "owasp.ast07 attack.discovery attack.t1083",
)
UNTRACED = built_in_rule(
    "call-without-trace",
    "low",
    "A logged command left no trace",
    "The audit log covers this call, and has no exec for its command. The agent's log may be false, or the "
    "command ran elsewhere.",
    "owasp.ast09 attack.defense-evasion attack.t1070",
)
ALL = (FLOW, VIA_MODEL, PROMPTED, SUSPICIOUS_TEXT, NEW_CAPABILITY, UNTRACED)
