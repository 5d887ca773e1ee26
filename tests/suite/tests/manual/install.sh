# Puts the unpacked package ($PACKAGE) into the private system, with the programs under test ($BUILT)
# in place of its own. Adds the user `reader`, who may use sudo.
layer=/run/layers/package
mkdir -p "$layer"/{upper,work}
mount -t overlay -o "lowerdir=$PACKAGE/usr:/usr,upperdir=$layer/upper,workdir=$layer/work" overlay /usr
cp -a "$PACKAGE"/lib/systemd /lib/
rm -rf /usr/local/{bin,lib}/donjon
for file in /usr/bin/donjon /usr/lib/donjon/*.so; do
    mount --bind "$BUILT/${file##*/}" "$file"
done

# Root's real home is not private.
sed -i '/^root:/s,:/root:,:/run/root:,' /etc/passwd
chmod 755 "$FOLDER"
useradd --create-home --home-dir "$FOLDER/home" reader
chown reader "$FOLDER"
echo 'reader ALL=(ALL) NOPASSWD:SETENV: ALL' >/etc/sudoers.d/reader
