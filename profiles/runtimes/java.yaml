summary: Java, Maven and Gradle
includes: [build]
commands: [java, javac, jar, mvn, gradle]
read:
  - /etc/{java*,maven,.java}/**
  - /usr/share/{java,maven,maven-repo,gradle}/**
  - /proc/{cgroups,*/coredump_filter,*/net/if_inet6}
  - /sys/kernel/mm/**
programs:
  - /usr/lib/jvm/**
  - ~/.{sdkman,jenv,jdks}/**
caches: {GRADLE_USER_HOME: .gradle, MAVEN_USER_HOME: .m2}
sets:
  MAVEN_OPTS: -Duser.home=${cache}
  # Java ignores TMPDIR.
  JAVA_TOOL_OPTIONS: -XX:-UsePerfData "-Djava.io.tmpdir=${tmp}"
settings: [~/.m2/settings.xml, ~/.gradle/gradle.properties]
path: [~/.sdkman/candidates/*/current/bin, ~/.jenv/shims]
variables: [JAVA_HOME]
