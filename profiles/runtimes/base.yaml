summary: the system's libraries, locales, time zones and harmless devices
read:
  - /etc/ld.so.{cache,preload}
  - /etc/{passwd,group,nsswitch.conf,localtime,timezone,locale.alias,os-release,debian_version,mime.types}
  - /etc/ssl/openssl.cnf
  - /etc/terminfo/**
  - /{usr/,usr/local/,}lib{,32,64}/**
  - /usr/share/{locale,zoneinfo,terminfo,i18n,coreutils/locales}/**
  - /dev/{random,urandom}
  - /proc/{cpuinfo,meminfo,stat,filesystems,uptime,loadavg,version}
  - /proc/sys/{kernel/osrelease,kernel/ngroups_max,kernel/cap_last_cap,kernel/random/uuid,vm/overcommit_memory,vm/mmap_min_addr,crypto/fips_enabled}
  # No rule can match only a process's own pid. The kernel shows maps and fd/ only within the same profile.
  - /proc/*/fd/**
  - /proc/*/{maps,mounts,mountinfo,cgroup}
  # The hook, the MCP proxy and Guard check calls against the policy that is in force for them.
  - /proc/*/attr/apparmor/current
  - /run/fencekernel/in-force/*
  - /etc/fencekernel/installed/*
  - /sys/devices/system/cpu/**
  - /sys/kernel/mm/transparent_hugepage/{enabled,hpage_pmd_size}
write:
  - /dev/{null,zero,full,tty}
map:
  - /{usr/,usr/local/,}lib{,32,64}/**
