# An nginx as people have it, with its key in a file.
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=example.org \
    -keyout /etc/ssl/private/site.key -out /etc/ssl/site.crt
cat >/etc/nginx/conf.d/site.conf <<'END'
server {
    listen 443 ssl;
    ssl_certificate /etc/ssl/site.crt;
    ssl_certificate_key /etc/ssl/private/site.key;
    return 200 hello;
}
END
nginx &>/run/nginx.log
