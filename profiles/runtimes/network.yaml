summary: name lookup and certificates
read:
  - /etc/resolv.conf
  - /etc/{hosts,host.conf,gai.conf,services,protocols}
  - /run/systemd/resolve/{resolv.conf,stub-resolv.conf}
  - /etc/ssl/certs/**
  - /etc/gnutls/config
  - /{usr,usr/local}/share/ca-certificates/**
  - /usr/share/publicsuffix/**
