import java.net.InetAddress;
import java.net.Socket;
import java.security.*;
import java.security.cert.X509Certificate;
import java.security.spec.*;
import java.util.*;
import java.util.concurrent.*;
import javax.net.ssl.*;

class Client {
    public static void main(String[] arguments) throws Exception {
        // From the guide.
        System.out.printf("aliases %s, chains of %d and %d%n",
                new TreeSet<>(Collections.list(store.aliases())),
                store.getCertificateChain("p256").length, store.getCertificateChain("rsa").length);

        PrivateKey rsa = (PrivateKey) store.getKey("rsa", null);
        PublicKey rsaPublic = store.getCertificate("rsa").getPublicKey();
        sign(provider, "SHA256withECDSA", key, store.getCertificate("p256").getPublicKey());
        sign(provider, "SHA384withRSA", rsa, rsaPublic);
        sign(provider, "RSASSA-PSS", rsa, rsaPublic);
        for (String version : List.of("TLSv1.2", "TLSv1.3")) {
            shakeHands(store, version, "p256");
            shakeHands(store, version, "rsa");
        }
    }

    /** Prints whether Java's own provider verifies the signature, and whether the token does. */
    static void sign(Provider provider, String algorithm, PrivateKey key, PublicKey publicKey)
            throws Exception {
        byte[] message = new byte[100_000];
        Signature signer = configured(Signature.getInstance(algorithm, provider));
        signer.initSign(key);
        signer.update(message);
        byte[] signature = signer.sign();
        System.out.print(algorithm);
        Provider own = Security.getProviders("Signature." + algorithm)[0];
        for (Provider judge : List.of(own, provider)) {
            Signature verifier = configured(Signature.getInstance(algorithm, judge));
            verifier.initVerify(publicKey);
            verifier.update(message);
            System.out.print(" " + verifier.verify(signature));
        }
        System.out.println();
    }

    static Signature configured(Signature signature) throws Exception {
        if (signature.getAlgorithm().equals("RSASSA-PSS")) {
            signature.setParameter(new PSSParameterSpec("SHA-256", "MGF1", MGF1ParameterSpec.SHA256, 32, 1));
        }
        return signature;
    }

    static void shakeHands(KeyStore store, String version, String alias) throws Exception {
        KeyManagerFactory keys = KeyManagerFactory.getInstance("SunX509");
        keys.init(store, null);
        SSLContext server = SSLContext.getInstance(version);
        server.init(new KeyManager[] {new OneKey((X509KeyManager) keys.getKeyManagers()[0], alias)}, null, null);

        KeyStore trusted = KeyStore.getInstance("JKS");
        trusted.load(null, null);
        trusted.setCertificateEntry(alias, store.getCertificate(alias));
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(trusted);
        SSLContext client = SSLContext.getInstance(version);
        client.init(null, trust.getTrustManagers(), null);

        InetAddress here = InetAddress.getLoopbackAddress();
        try (var listener = server.getServerSocketFactory().createServerSocket(0, 1, here);
             var socket = (SSLSocket) client.getSocketFactory().createSocket(here, listener.getLocalPort());
             var accepted = (SSLSocket) listener.accept()) {
            var served = new FutureTask<Void>(() -> { accepted.startHandshake(); return null; });
            new Thread(served).start();
            socket.startHandshake();
            served.get();
            SSLSession session = socket.getSession();
            System.out.println(session.getProtocol() + " "
                    + session.getPeerCertificates()[0].getPublicKey().getAlgorithm());
        }
    }

    /** Shows a server only one of the token's keys. */
    record OneKey(X509KeyManager all, String alias) implements X509KeyManager {
        public String chooseServerAlias(String type, Principal[] issuers, Socket socket) {
            return getPrivateKey(alias).getAlgorithm().equals(type) ? alias : null;
        }
        public PrivateKey getPrivateKey(String name) { return all.getPrivateKey(name); }
        public X509Certificate[] getCertificateChain(String name) { return all.getCertificateChain(name); }
        public String[] getServerAliases(String type, Principal[] issuers) { return null; }
        public String[] getClientAliases(String type, Principal[] issuers) { return null; }
        public String chooseClientAlias(String[] types, Principal[] issuers, Socket socket) { return null; }
    }
}
