summary: the ssh client, without any key
includes: [shell]
commands: [ssh, scp, sftp, ssh-add, cat]
read:
  - /etc/ssh/{ssh_config,ssh_config.d/**,ssh_known_hosts,ssh_known_hosts2}
  - /etc/gss/**
