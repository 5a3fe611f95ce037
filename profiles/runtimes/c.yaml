summary: C and C++ compilers, headers and build tools
includes: [build]
commands: [cc, c++, gcc, g++, cpp, clang, clang++, as, ld, ld.bfd, ld.gold, ld.lld, ar, ranlib, nm, strip, objcopy,
           objdump, readelf, cmake, ctest, ninja, pkg-config, m4, bison, flex]
read:
  - /usr/{,local/}include/**
  - /usr/{,local/}share/{cmake*,pkgconfig,bison}/**
  - /etc/ld.so.conf{,.d/**}
execute:
  - /usr/{lib,libexec}/gcc/**
  - /usr/lib/llvm-*/bin/*
