"""A developer's everyday tasks, as shell commands. Each starts in an empty folder of the project."""

from guest.developer import PROJECT, THIRD_PARTY
from guest.web import HOST

_C = r"""printf '#include <stdio.h>\nint main(void) { puts("ok"); return 0; }\n' > main.c"""
_COMMIT = "echo $RANDOM >> file; git add file; git commit -qm Change"

LANGUAGES = {
    "python venv and pip": """python3 -m venv --without-pip .venv
        python3 -m pip --python .venv/bin/python install -q greet; .venv/bin/python -c 'import greet'""",
    "pytest with tmp_path": """echo 'def test(tmp_path): (tmp_path / ".env").write_text("A=1")' > test_a.py
        python3 -m pytest -q""",
    "uv": "uv venv -q; uv pip install -q --native-tls greet; .venv/bin/python -c 'import greet'",
    "python extension": r"""printf '#include <Python.h>
        static PyModuleDef m = {PyModuleDef_HEAD_INIT, "fast"};
        PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&m); }' > fast.c
        cc -shared -fPIC $(python3-config --includes) fast.c -o fast.so; python3 -c 'import fast'""",
    "multiprocessing manager": """python3 -c 'import multiprocessing as m
with m.Manager() as manager: assert manager.dict(a=1)["a"] == 1'""",
    "npm install": "echo {} > package.json; npm install --no-audit --no-fund greet; ls node_modules/greet",
    "node from nvm": "node -p process.execPath | grep .nvm",
    "tsx": f"""echo 'const n: number = 1; console.log(n)' > a.ts
        {THIRD_PARTY}/node/node_modules/.bin/tsx a.ts""",
    "make and cc": f"{_C}; make main; ./main",
    "c++": """echo '#include <cstdio>
int main() { std::puts("ok"); }' > a.cpp; g++ a.cpp -o /tmp/a.out; /tmp/a.out""",
    "cmake and ctest": f"""{_C}
        printf 'cmake_minimum_required(VERSION 3.20)\\nproject(a C)\\nenable_testing()
        add_executable(a main.c)\\nadd_test(a a)\\n' > CMakeLists.txt
        cmake -B build; cmake --build build; ctest --test-dir build""",
    "go test": f"""mkdir -p $(go env GOCACHE); cp -r {THIRD_PARTY}/go-build/. $(go env GOCACHE)
        go mod init example.com/a
        printf 'package a\\nimport "testing"\\nfunc TestB(t *testing.T) {{ t.TempDir() }}\\n' > a_test.go
        go test""",
    "cargo test": "cargo new -q --lib adder; cd adder; cargo test -q --offline --lib",
    "java through the proxy": f"""echo 'class A {{ public static void main(String[] a) throws Exception {{
        java.io.File.createTempFile("abc", "d");
        new java.net.URL("http://{HOST}/hello.txt").openStream().transferTo(System.out); }} }}' > A.java
        javac -nowarn A.java; java A | grep hello""",
    "ruby from rbenv, and a gem": """ruby -e 'puts File.readlink("/proc/self/exe")' | grep .rbenv
        mkdir lib; echo 'WORD = 1' > lib/word.rb
        echo 'Gem::Specification.new("word", "1") { |s| s.summary = s.author = "w"
        s.files = ["lib/word.rb"] }' > w.gemspec
        gem build -q w.gemspec; gem install --local -N word-1.gem; ruby -rword -e 'p WORD'""",
    "perl": """perl -MFile::Temp -e 'print File::Temp->new->filename'""",
}

TOOLS = {
    "git init and commit": f"git init -q; {_COMMIT}; [ $(git config core.filemode) = true ]",
    "git config": """git init -q; git config user.name Kim; git config pull.rebase true
        git config user.name | grep Kim""",
    "git clone over https": f"git clone -q https://{HOST}/repo.git; cat repo/README; rm -rf repo",
    "git clone of a folder": f"git clone -q {PROJECT} copy; git -C copy pull -q",
    "git remote add and push -u": f"""git init -q --bare remote.git; git init -q work; cd work; {_COMMIT}
        git remote add origin ../remote.git; git push -qu origin main; git rev-parse @{{u}}
        git remote rename origin upstream; git remote remove upstream""",
    "git push -u over ssh": f"cd {PROJECT}; git push -qu origin main; git config branch.main.remote",
    "git tracking branch": f"""cd {PROJECT}; git push -q origin main:topic; git fetch -q
        git checkout -q topic
        git rev-parse @{{u}}; git checkout -q main; git branch -qD topic""",
    "git worktree": f"""git worktree add -q -b side tree; (cd tree; {_COMMIT}); git worktree move tree moved
        git -C moved status; git worktree remove moved; git worktree add -q /tmp/tree side""",
    "git submodules": f"""git init -q top; cd top; git submodule add -q https://{HOST}/repo.git flat
        git submodule add -q https://{HOST}/repo.git lib/deep; git commit -qm Add; git status; cd ..
        git clone -q --recurse-submodules top again; cat again/lib/deep/README
        git -C again/lib/deep log -1""",
    "git rebase, stash and gc": f"""git init -q; {_COMMIT}; git checkout -qb b; echo > b; git add b
        git commit -qm B
        git checkout -q main; {_COMMIT}; git rebase -q main b; echo >> b; git stash -q; git stash pop -q
        git gc -q""",
    "ssh": "ssh forge whoami | grep -x git",
    "curl and jq": f"curl -fsS https://{HOST}/greet | jq -r .name | grep greet",
    "a script of its own": "printf '#!/bin/sh\\necho ok\\n' > go.sh; chmod +x go.sh; ./go.sh",
    "temporary files": """folder=$(mktemp -d); echo a > $folder/a; echo b > /tmp/b; echo c > /dev/shm/c
        echo d > /var/tmp/d; mv $folder/a .; tar -czf /tmp/a.tgz a; diff <(tar -xzOf /tmp/a.tgz) a""",
    "a dev server": """python3 -m http.server 8123 2>/dev/null & curl -fs --retry 60 --retry-delay 1 \\
        --retry-connrefused localhost:8123; kill $!""",
    "redis on a socket": """redis-server --port 0 --unixsocket $PWD/r.sock &
        until [ -S r.sock ]; do sleep 1; done
        redis-cli -s r.sock set a 1; redis-cli -s r.sock shutdown nosave; wait""",
    "postgres on a socket": """PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
        initdb --no-sync -A peer data >/dev/null
        pg_ctl -D data -o "-k /tmp -h ''" -t 300 -l log start; psql -h /tmp postgres -c 'select 1'
        pg_ctl -D data stop""",
    "sqlite": "sqlite3 a.db 'pragma journal_mode=wal; create table t(x); select count(*) from t'",
    "a terminal": "script -qec 'tty; stty size' /dev/null | grep /dev/pts/",
    "looking around": """ps aux; uname -a; df -h .; free; nproc; dpkg -s git; rg -c Widget ../..
        man -w ls || true""",
    "zsh": "zsh -c 'cat <<< ok'",
}
