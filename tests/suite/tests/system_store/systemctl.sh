#!/bin/bash
# Takes the place of systemctl where systemd cannot run. It enables a unit with the real one, and
# starts it by the unit's own lines, but without its confinement.
set -e
instance=${2#*@}
instance=${instance%.service}
pidfile=/run/$instance.pid

line() { sed -n "s/%i/$instance/g; s/\\$\\$/$/g; s/^$1=//p" "${files[@]}"; }
is_active() { [[ -f $pidfile ]] && kill -0 "$(<"$pidfile")" 2>/dev/null; }

start() {
    local user as credential given=/run/credentials/$unit
    user=$(line User)
    as="setpriv --reuid $user --regid $user --init-groups --no-new-privs env -i -C / PATH=$PATH"
    install -d -o "$user" -g "$user" -m "$(line RuntimeDirectoryMode)" "/run/$(line RuntimeDirectory)"
    install -d -o "$user" -g "$user" -m "$(line StateDirectoryMode)" "/var/lib/$(line StateDirectory)"
    umask "$(line UMask)"
    for credential in $(line LoadCredentialEncrypted); do
        install -d -o "$user" -m 500 "$given"
        systemd-creds decrypt --name "${credential%%:*}" "${credential#*:}" "$given/${credential%%:*}"
        chown "$user" "$given"/*
        as+=" CREDENTIALS_DIRECTORY=$given"
    done
    $as $(line Environment) $(line ExecStart) </dev/null &>>/run/journal &
    echo $! >"$pidfile"
    eval "$as MAINPID=$! $(line ExecStartPost)"
}

stop() {
    ! is_active || kill "$(<"$pidfile")"
    while is_active; do sleep 0.01; done
    rm -rf "$pidfile" "/run/$(line RuntimeDirectory)" "/run/credentials/$unit"
}

unit=$2
shopt -s nullglob
files=("/etc/systemd/system/${unit%@*}@.service" "/etc/systemd/system/$unit.d"/*.conf)
case $1 in
daemon-reload) ;;
enable | disable) /bin/systemctl --root=/ "$@" ;;
start) is_active || start ;;
stop) stop ;;
restart) stop; start ;;
*) exit 2 ;;
esac
