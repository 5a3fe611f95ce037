# The APIs whose keys `run` keeps outside. If url_variable is set, it replaces url.
services:
  - url: https://api.anthropic.com
    url_variable: ANTHROPIC_BASE_URL
    keys: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN]
  - url: https://api.openai.com/v1
    url_variable: OPENAI_BASE_URL
    keys: [OPENAI_API_KEY, CODEX_API_KEY]
  - url: https://generativelanguage.googleapis.com
    url_variable: GOOGLE_GEMINI_BASE_URL
    keys: [GEMINI_API_KEY, GOOGLE_API_KEY]
