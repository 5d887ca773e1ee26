# shellcheck shell=bash
# What the two demos share.

# The script's own lines go to descriptor 3, so that they show while a result is being captured.
exec 3>&1
narrate() { printf '\n# %s\n' "$*" >&3; }
show() { printf '$ %s\n' "$*" >&3; }
run() { show "$@"; "$@"; }
fail() { echo "demo: $*" >&2; exit 1; }

# A VM publishes no port of its own loopback.
feed_address=()
if [[ " $* " == *[\ =]"vm "* ]]; then feed_address=(--env WATCHLIST_ADDRESS=0.0.0.0); fi

# Country code 999 is unassigned, so these are nobody's numbers.
random_number() {
    printf '+999%06d%06d\n' "$((SRANDOM % 1000000))" "$((SRANDOM % 1000000))"
}

# await_count ENCLAVE FIELD NUMBER
await_count() {
    local attempt
    for ((attempt = 0; attempt < 600; attempt++)); do
        [[ $(donjon call "$1" watchlist:stats) =~ \"$2\":\ *$3[^0-9] ]] && return
        sleep 0.1
    done
    fail "$1 did not count $3 $2"
}
