# Comes before each script of a test, which runs as root already.
set -eo pipefail
cd /run/root

# No test uses this machine's own TPM. Some start one here.
export SYSTEMD_TPM2_DEVICE=swtpm:port=2321

sudo() { "$@"; }

donjon() {
    if [[ "$1 $2" == "system install" ]]; then
        "$DONJON" "$@" $LAUNCH
    else
        "$DONJON" "$@"
    fi
}

# as USER COMMAND…, with no environment.
as() { setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups env -i -C / "${@:2}"; }
