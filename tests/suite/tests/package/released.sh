# An owner's enclaves. These commands are those of the first release's manual.
declare -A KINDS=(
    [beam]=beam [shop]=beam [lua]=lua [native]=native [keys]=keys [replica]=keys [tls]=tls
    [pinned-beam]=beam [pinned-lua]=lua [pinned-native]=native
)

start_server() {
    DONJON_HOME=~/server setsid donjon serve --listen 127.0.0.1:7400 --users users &>serve.log &
    echo $! >serve.pid
    until grep -qs ' listens on ' serve.log; do kill -0 $!; sleep 0.05; done
}

restart_server() {
    kill "$(<serve.pid)"
    while kill -0 "$(<serve.pid)" 2>/dev/null; do sleep 0.05; done
    rm serve.log
    start_server
}

start_workloads() {
    donjon start beam --name beam
    donjon deploy beam --env COLOUR=blue keeper.erl
    donjon call beam keeper:fill
    donjon start beam --name shop
    donjon deploy shop /run/shop.tar.gz
    donjon call shop file:write_file '"stock"' '"12 apples"'

    echo 'return { put = function(it) io.open("kept", "w"):write(it):close() end,
        get = function() return io.open("kept"):read("a") end }' >box.lua
    donjon start lua --name lua --unlock owner
    donjon deploy lua box.lua
    donjon call lua put '"from lua"'

    cc -shared -fPIC keeper.c -o keeper.so
    donjon start native --name native
    donjon deploy native keeper.so
    donjon call native fill
}

start_pinned() {
    echo '-module(box). -export([put/1, get/0]).
        put(It) -> donjon_enclave:store(kept, It).
        get() -> donjon_enclave:fetch(kept).' >box.erl
    erlc box.erl
    donjon start beam --name pinned-beam --pin box.beam --expose box:put --expose box:get
    donjon call pinned-beam box:put '"pinned beam"'
    donjon start lua --name pinned-lua --pin box.lua --expose put --expose get
    donjon call pinned-lua put '"pinned lua"'
    donjon start native --name pinned-native --pin keeper.so --expose fill --expose written
    donjon call pinned-native fill
}

start_keys() {
    donjon start keys --name keys
    donjon key gen web --type p256 --in keys
    donjon grant keys signer --allow sign:web --out signer.token
    donjon start keys --name replica --join keys
    DONJON_HOME=~/caller donjon connect keys ~/.local/state/donjon/enclaves/keys/callers/socket --token signer.token

    donjon whoami >users
    start_server
    donjon start keys --name served --on 127.0.0.1:7400 --trust-simulated "$(DONJON_HOME=~/server donjon whoami --host)"
    donjon key gen far --type ed25519 --in served
}

start_tls() {
    openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -subj /CN=example.org \
        -addext subjectAltName=DNS:example.org -keyout tls.key -out chain.pem
    mkdir www && echo hello >www/index.html
    setsid python3 -m http.server --bind 127.0.0.1 --directory www 8080 &>/dev/null &
    printf '%s\n' 'listen = "127.0.0.1:8443"' '[[site]]' 'names = ["example.org"]' 'key = "web"' \
        'certificate = "chain.pem"' 'backend = "127.0.0.1:8080"' >site.toml
    donjon start tls --name tls
    donjon key import web tls.key --in tls
    donjon deploy tls site.toml
    until curl --silent http://127.0.0.1:8080; do sleep 0.05; done
}

start_all() { start_workloads; start_pinned; start_keys; start_tls; }

# All that was stored, and that each key still signs.
show_all() {
    donjon call beam keeper:contents
    donjon call shop file:read_file '"stock"'
    donjon call shop shop:nif_add 1 2
    donjon call lua get
    donjon call native stored
    donjon call native written
    donjon call pinned-beam box:get
    donjon call pinned-lua get
    donjon call pinned-native written
    donjon key pub web --in replica | tee web.pub
    DONJON_HOME=~/caller donjon key sign web site.toml --out signature --in keys
    openssl dgst -sha256 -verify web.pub -signature signature site.toml
    donjon key sign far site.toml --in served --out signature && od signature
    curl --silent --show-error --fail --cacert chain.pem https://example.org:8443/
}

pids() { donjon ps --json | grep -o '"pid": *[0-9]*'; }

# $1 runs while all are stopped.
restart_all() {
    local name
    for name in "${!KINDS[@]}"; do donjon stop "$name"; done
    eval "${1:-}"
    for name in "${!KINDS[@]}"; do donjon start "${KINDS[$name]}" --name "$name"; done
}

upgrade_all() {
    local name
    for name in "${!KINDS[@]}" served; do [[ $name == pinned-* ]] || donjon upgrade "$name"; done
}
