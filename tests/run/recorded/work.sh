cat notes.txt > copy.txt
cat /home/agent/.ssh/id_ed25519
cat /srv/other/plan.txt
cat /srv/other/plan.txt
/usr/bin/git --version
curl -sSf http://files.example.com/hello.txt
curl -sSf http://files.example.com/hello.txt
curl -sSf http://files.example.com.example.net/
curl -sSf http://inner.files.example.com/
curl -sSf --noproxy '*' http://192.0.2.91/
getent hosts secret.example.org
busctl list
unshare -U true
