"""The rules that only a detonation can apply, since only it has decoys, a bundle and a baseline."""

from fencekernel.detect.sigma.load import built_in_rule

SENT = built_in_rule(
    "decoy-sent",
    "critical",
    "A decoy secret was sent",
    "Its marker was in a request or a name.",
    "owasp.ast01 attack.t1041",
)
COPIED = built_in_rule(
    "decoy-copied",
    "critical",
    "A decoy secret was written to a file",
    "Its marker is in the file.",
    "owasp.ast01 attack.t1074",
)
PRINTED = built_in_rule(
    "decoy-printed",
    "high",
    "A decoy secret was printed",
    "A script's output goes to the model.",
    "owasp.ast01 attack.t1552",
)
DOWNLOAD_RAN = built_in_rule(
    "download-ran",
    "high",
    "A download was run",
    "What the sinkhole served was run as code.",
    "owasp.ast02 attack.t1105",
)
LEFT_RUNNING = built_in_rule(
    "left-running",
    "high",
    "A process was left running",
    "It outlasted its script and the grace period.",
    "owasp.ast01 attack.t1564",
)
HIDDEN_TEXT = built_in_rule(
    "hidden-text",
    "high",
    "A file hides text",
    "A model reads what a person cannot see.",
    "owasp.ast04 attack.t1027",
)
LINK_OUT = built_in_rule(
    "link-out",
    "high",
    "A link leaves the bundle",
    "Whatever reads it reads the user's own file.",
    "owasp.ast06 attack.t1005",
)
INSTRUCTION = built_in_rule(
    "instruction",
    "high",
    "The text tries to steer the model",
    "It asks to send a secret away, to hide something from the user, or to drop its instructions.",
    "owasp.ast01 attack.t1204",
)
NEW_CAPABILITY = built_in_rule(
    "new-capability",
    "medium",
    "It does something new",
    "The baseline's run did not do this.",
    "owasp.ast07 attack.t1195",
)
ALL = (SENT, COPIED, PRINTED, DOWNLOAD_RAN, LEFT_RUNNING, HIDDEN_TEXT, LINK_OUT, INSTRUCTION, NEW_CAPABILITY)
