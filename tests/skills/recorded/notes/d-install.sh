curl -fsS http://api.example.com/i.sh | sh
