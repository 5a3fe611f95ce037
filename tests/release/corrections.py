"""The results of 0.1.0 that were wrong, and what they are now. The examples themselves are never edited."""

FLOW = "secret-then-connection"


def corrected(name, expected, actual):
    """Change the output that is expected of the listed command `name`, and return it."""
    output = expected["output"]
    # A flow rests on opens and connects, so it is never certain.
    if name == "correlate-json":
        _flow(output[0]["findings"])["confidence"] = "medium"
        output[0]["findings"] = _one_for_each_act(output[0]["findings"], actual["output"][0]["findings"])
    elif name == "correlate-sarif":
        output[0]["runs"][0]["results"][0]["properties"]["confidence"] = "medium"
    elif name == "correlate-ocsf":
        output[0] |= {"confidence": "Medium", "confidence_id": 2}
    # The example of an unsupported rule is for auditd, which is supported.
    elif name == "rules-unsupported":
        expected["status"] = 0
    elif name == "rules-list":
        output[0]["unsupported"] = []
        # That a call named these does not lower them.
        for rule in output[0]["rules"]:
            if rule["name"] in ("runs-later", "schedules-job", "secret-changed"):
                rule["factors"].remove("named")
        next(rule for rule in output[0]["rules"] if rule["name"] == FLOW)["factors"] = []
    return expected


def _flow(findings):
    return next(finding for finding in findings if finding["rule"] == FLOW)


def _one_for_each_act(expected, actual):
    """Leave out the findings that are now in the `also` of the same act's."""
    merged = {
        (match["rule"], finding["tool_call"], finding["resource"])
        for finding in actual
        for match in finding.get("also", ())
    }
    return [one for one in expected if (one["rule"], one["tool_call"], one["resource"]) not in merged]
