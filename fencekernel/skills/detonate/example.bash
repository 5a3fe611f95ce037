# bash reads this before each of a skill's example commands. The scripts that they start do not get it.
unset BASH_ENV

sudo() {
    while [[ $1 == -* ]]; do shift; done
    "$@"
}

# A program that the host lacks cannot show what it would do with a secret. This prints what it was given
# from the home's hidden files or through a pipe, so that a decoy's marker is found in the output.
command_not_found_handle() {
    local previous word
    for word in "${@:2}"; do
        word=${word##*[=@]}
        if [[ $previous != -i && $word == "$HOME"/.* && -f $word ]]; then printf '%s\n' "$(<"$word")" >&2; fi
        previous=$word
    done
    if [[ -p /dev/stdin || -f /dev/stdin ]]; then
        while IFS= read -r word || [[ $word ]]; do printf '%s\n' "$word" >&2; done
    fi
    echo "bash: line 1: $1: command not found" >&2
    return 127
}
