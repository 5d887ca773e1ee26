# Comes before each script of a test.
set -eo pipefail
cd

install_package() { dpkg --install /run/donjon.deb; }

visit() { curl --silent --show-error --fail --max-time 60 --cacert /etc/ssl/site.crt https://example.org; }

# Not a reload, after which a worker that has read the key's file might still answer.
restart_nginx() {
    nginx -s stop
    while pgrep nginx >/dev/null; do sleep 0.05; done
    nginx &>/run/nginx.log || { cat /run/nginx.log >&2; false; }
}

move_key_into_store() {
    donjon system install
    donjon key import web /etc/ssl/private/site.key
    echo 'ssl_engine pkcs11;' >/etc/nginx/modules-enabled/pkcs11.conf
    sed -i 's|/etc/ssl/private/site.key|"engine:pkcs11:pkcs11:token=keys;object=web"|' /etc/nginx/conf.d/site.conf
    rm /etc/ssl/private/site.key
    restart_nginx
}

