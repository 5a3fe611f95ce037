"""The smallest agent there can be: it runs each command, and logs it in fencekernel's own format.

Usage: python3 agent.py SESSION FOLDER COMMAND...
"""

import json
import os
import subprocess
import sys
import time

session, folder, *commands = sys.argv[1:]


def log(**record: object) -> None:
    with open(f"{folder}/{session}.jsonl", "a") as file:
        print(json.dumps(record), file=file)


log(type="session", schema=1, id=session, agent="plain", cwd=os.getcwd(), start=time.time())
for number, command in enumerate(commands, 1):
    log(type="call", id=f"call{number}", tool="shell", command=command, start=time.time())
    subprocess.run(["/bin/sh", "-c", command])
    log(type="call", id=f"call{number}", end=time.time())
