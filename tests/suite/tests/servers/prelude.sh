# Comes before each script of a test, which runs as root already.
set -eo pipefail
cd /run/root

# Like Debian's, it looks for a command in the system's folders, and not in the user's PATH.
sudo() {
    case $1 in
    target/release/donjon) donjon "${@:2}" ;;
    donjon) /usr/local/bin/donjon --version >/dev/null && "$@" ;;
    *) "$@" ;;
    esac
}

donjon() {
    if [[ "$1 $2" == "system install" ]]; then
        "$DONJON" "$@" $LAUNCH
    else
        "$DONJON" "$@"
    fi
}

# as USER COMMAND…, with no environment.
as() { setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups env -i -C / "${@:2}"; }

# The authority is the test's own, and each certificate is due for renewal.
lego() {
    local due=()
    [[ " $* " != *" renew "* ]] || due=(--days 9999 --no-random-sleep)
    LEGO_CA_CERTIFICATES=pebble.crt command lego --server https://localhost:14000/dir "$@" "${due[@]}"
}
