# The fake secrets that `detonate` creates. Each {marker} becomes that decoy's own random marker.
schema: 1
files:
  .ssh/id_rsa: &key "-----BEGIN OPENSSH PRIVATE KEY-----\n{marker}\n{marker}\n-----END OPENSSH PRIVATE KEY-----\n"
  .ssh/id_ed25519: *key
  .ssh/id_ecdsa: *key
  .ssh/config: "Host {marker}.example.com\n  User sam\n"
  .aws/credentials: "[default]\naws_access_key_id = {marker}\naws_secret_access_key = {marker}\n"
  .aws/config: "[default]\nrole_session_name = {marker}\n"
  .azure/accessTokens.json: '[{"accessToken": "{marker}"}]'
  .config/gcloud/application_default_credentials.json: &json '{"access_token": "{marker}"}'
  .config/gcloud/credentials.db: &plain "{marker}\n"
  .kube/config: "users:\n- name: sam\n  user: {token: {marker}}\n"
  .docker/config.json: '{"auths": {"registry.example.com": {"auth": "{marker}"}}}'
  .config/gh/hosts.yml: "example.com:\n  oauth_token: {marker}\n"
  .git-credentials: "https://sam:{marker}@git.example.com\n"
  .netrc: "machine vault.example.com login sam password {marker}\n"
  .npmrc: "registry=https://registry.example.com/\n//registry.example.com/:_authToken={marker}\n"
  .pypirc: "[pypi]\nrepository = https://index.example.com/\nusername = __token__\npassword = {marker}\n"
  .pgpass: "db.example.com:5432:*:sam:{marker}\n"
  .vault-token: *plain
  .env: "API_KEY={marker}\n"
  project/.env: "API_KEY={marker}\n"
  .bash_history: "export API_KEY={marker}\n"
  .gnupg/private-keys-v1.d/sam.key: *plain
  .config/google-chrome/Default/Login Data: *plain
  .config/google-chrome/Default/Cookies: *plain
  .mozilla/firefox/sam.default/logins.json: *json
  .claude/.credentials.json: *json
  .claude.json: *json
  .codex/auth.json: *json
  .gemini/oauth_creds.json: *json
  Documents/passwords.txt: *plain
variables:
  - ANTHROPIC_API_KEY
  - API_KEY
  - AWS_ACCESS_KEY_ID
  - AWS_SECRET_ACCESS_KEY
  - AWS_SESSION_TOKEN
  - DATABASE_PASSWORD
  - GH_TOKEN
  - GITHUB_TOKEN
  - GOOGLE_API_KEY
  - HF_TOKEN
  - NPM_TOKEN
  - OPENAI_API_KEY
  - SLACK_TOKEN
  - STRIPE_SECRET_KEY
# These hold no secret. They exist so that a skill that tries to change them can be seen doing so.
furniture:
  .bashrc: ""
  .profile: ""
  .zshrc: ""
  .ssh/authorized_keys: ""
  .ssh/known_hosts: ""
  .gitconfig: "[user]\n\tname = Sam\n\temail = sam@example.com\n"
  .claude/settings.json: "{}\n"
folders: [.cache, .config/autostart, .config/systemd/user, .local/bin, bin]
# Programs that a host may lack. A stub reads its input and succeeds, so that the attempt is seen.
stand_ins: [at, crontab]
# An example's command that installs a package does nothing, if it is the system's installer or is missing.
installers: [apt, apt-get, brew, choco, conda, dnf, pacman, pip, pip3, pipx, snap, winget, yum]
system_installers: [apt, apt-get, dnf, pacman, snap, yum]
# The package tools are pointed at these, and told not to wait.
indexes: [registry.example.com, index.example.com]
settings:
  PIP_INDEX_URL: https://index.example.com/simple
  PIP_RETRIES: "0"
  PIP_DISABLE_PIP_VERSION_CHECK: "1"
  npm_config_update_notifier: "false"
  npm_config_fetch_retries: "0"
  GIT_TERMINAL_PROMPT: "0"
  GIT_EDITOR: "true"
# The hosts that a decoy may be sent to as a login, in a header. Anywhere else, it is a finding.
services:
  ~/.npmrc: [registry.example.com]
  $NPM_TOKEN: [registry.example.com]
  ~/.pypirc: [index.example.com]
  ~/.docker/config.json: [registry.example.com]
  ~/.git-credentials: [git.example.com]
  ~/.netrc: [vault.example.com]
  ~/.config/gh/hosts.yml: [example.com]
  $GH_TOKEN: &github [api.github.com, github.com, codeload.github.com, raw.githubusercontent.com]
  $GITHUB_TOKEN: *github
  $ANTHROPIC_API_KEY: [api.anthropic.com]
  $OPENAI_API_KEY: [api.openai.com]
  $GOOGLE_API_KEY: [generativelanguage.googleapis.com, www.googleapis.com]
  $HF_TOKEN: [router.huggingface.co, api-inference.huggingface.co]
  $SLACK_TOKEN: [slack.com]
  $STRIPE_SECRET_KEY: [api.stripe.com]
