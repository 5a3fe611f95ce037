# Gemini CLI's folders and routine activity. AgentBehaviour describes each key.
folder: .gemini
folder_variable: GEMINI_CLI_HOME
variable_names_home: true
log_folders: [tmp/*/chats]
log_paths: ['/chats/session-[^/]*\.jsonl?$']
not_logs: ['/\.gemini/tmp/[^/]+/(?!chats(?:/|$))']
log_names: ["-{id:.8}.json"]
always_wraps: true
program: /gemini(\.js)?$|/@google/gemini-cli/
wrapper: _bgpids_file=|pgrep -g 0
files: [~/.gemini/**, /tmp/gemini-*/**, /tmp/shell_pgrep_*]
# It loads the project's .env when it starts.
credentials: ["~/.gemini/{oauth_creds,gemini-credentials,mcp-oauth-tokens,a2a-oauth-tokens}.json{,.*}",
              ~/.gemini/.env]
reads: [/**/.env]
logs: [~/.gemini/tmp/*/chats/**]
maintains: ["~/.gemini/{settings,trustedFolders,trusted_hooks}.json", ~/.gemini/tmp/bin/**]
helpers: [git, rg, grep, ps, pgrep, sh, dash, bash, which, uname, getconf, ldd]
