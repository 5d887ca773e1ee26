# The first process of a test's own system. What is changed there lands in memory, and all its
# processes end when the test closes this one's input.
set -e
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs shm /dev/shm
for folder in /etc /usr/local/bin /usr/local/lib /var; do
    layer=/run/layers$folder
    mkdir -p "$layer"/{upper,work}
    mount -t overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" overlay "$folder"
done
mkdir -m 700 /run/root
# Open to all, as on an ordinary machine.
mknod -m 666 /run/layers/fuse c 10 229
mount --bind /run/layers/fuse /dev/fuse
rm -rf /etc/donjon /etc/hosts /var/lib/donjon-store /etc/pkcs11/modules /usr/local/bin/donjon
echo "127.0.0.1 localhost $HOSTNAME example.org rsa.example.org ec.example.org" >/etc/hosts
ip link set lo up
echo ready
# Not the last command, so that the shell stays, and reaps orphans.
cat
exit
