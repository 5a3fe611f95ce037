summary: Gemini CLI's own state and credentials
agent: true
selected_by: /gemini$|/@google/gemini-cli/.*\.js$
commands: [gemini, rg, ps, pgrep, which, getconf]
includes: [node, shell, zsh, coreutils, git, hook]
read:
  - ${package}/**
  # npm may put its dependencies beside it.
  - ${package}/../../@lydell/**
  - /etc/gemini-cli/**
  - /etc/machine-id
  - ~/.{gemini,agents/skills}/**
  - ~/.{bashrc,bash_profile,bash_login,bash_aliases,profile}
  - /proc/{,tty/drivers,sys/kernel/pid_max}
  - /proc/*/{stat,statm,status,cmdline}
write:
  - /tmp/gemini-*/**
  - /tmp/shell_pgrep_*
  # Its interactive screen gives each command a terminal.
  - /dev/{ptmx,pts/*}
own:
  - ~/.gemini/{oauth_creds,gemini-credentials,mcp-oauth-tokens,a2a-oauth-tokens,google_accounts,projects,state}.json*
  - ~/.gemini/{installation_id,user_id}
  - ~/.gemini/projects.json.lock/**
  - ~/.gemini/tmp/*/chats/**
own_readable:
  - ~/.gemini/{tmp,history}/**
sets:
  # It would otherwise start itself again as a second node, which counts as one of its tools.
  GEMINI_CLI_NO_RELAUNCH: "true"
map:
  - ${package}/**.node
  - ${package}/../../@lydell/**.node
exempt:
  - ~/.gemini/{oauth_creds,gemini-credentials,mcp-oauth-tokens,a2a-oauth-tokens}.json*
state:
  - ~/.gemini
  - ~/.gemini/tmp
domains: [generativelanguage.googleapis.com, cloudcode-pa.googleapis.com, oauth2.googleapis.com]
variables: [GEMINI_*, GOOGLE_API_KEY, GOOGLE_GEMINI_BASE_URL, GOOGLE_VERTEX_BASE_URL, GOOGLE_GENAI_USE_VERTEXAI,
            GOOGLE_CLOUD_PROJECT, GOOGLE_CLOUD_LOCATION]
needs_one_of: [GEMINI_API_KEY, GOOGLE_API_KEY, GOOGLE_GENAI_USE_VERTEXAI, ~/.gemini/oauth_creds.json]
providers:
  - {when: GOOGLE_GENAI_USE_VERTEXAI, url_variable: GOOGLE_VERTEX_BASE_URL,
     url: "https://${GOOGLE_CLOUD_LOCATION}-aiplatform.googleapis.com"}
  - {url_variable: GOOGLE_GEMINI_BASE_URL, url: "https://generativelanguage.googleapis.com"}
