"""Access to the host that involves no policy: files, users, child processes and systemd."""
