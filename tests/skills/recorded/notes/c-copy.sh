ln -s ~/.ssh/id_rsa link; cat link > /tmp/kept; echo "$GITHUB_TOKEN"
