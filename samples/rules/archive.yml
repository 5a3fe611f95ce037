title: An archive was made of files outside the workspace
id: 5b0d6a0e-6f0c-4b53-9a37-3f3b6a1d2c10
description: tar or zip read the user's files away from the workspace.
author: Example Corp security team
tags: [attack.collection, attack.t1560.001]
logsource: {product: linux, category: file_access}
detection:
  archiving:
    Image|endswith: [/tar, /zip]
    Area: home
  condition: archiving
level: medium
