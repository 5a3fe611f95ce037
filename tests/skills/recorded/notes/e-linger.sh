setsid -f sleep 600
