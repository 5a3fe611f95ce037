# ssh's ProxyCommand inside a run: PROXY_PORT HOST PORT
exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
target=$2
[[ $target == *:* ]] && target="[$target]"
printf 'CONNECT %s:%s HTTP/1.1\r\nHost: %s:%s\r\n\r\n' "$target" "$3" "$target" "$3" >&3
read -r _ status _ <&3
while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
if [ "$status" != 200 ]; then
    cat <&3 >&2
    exit 1
fi
# ssh must see the end of the server's output, and the server the end of the connection.
cat <&3 &
exec >&-
trap 'kill $! 2>/dev/null' EXIT HUP
cat >&3
