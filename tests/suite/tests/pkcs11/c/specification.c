/* The corners of PKCS#11 2.40 that clients lean on. */

#include "support.h"

static CK_SESSION_HANDLE session;
static CK_OBJECT_HANDLE rsa, rsa_public, p256;
static CK_BYTE output[512];
static CK_ULONG size;

static CK_RV no_lock(void *mutex) { return CKR_OK; }
static CK_RV no_mutex(void **mutex) { return CKR_OK; }

static void initializing(void) {
    CK_INFO info;
    GIVES(CKR_CRYPTOKI_NOT_INITIALIZED, C_GetInfo(&info));
    GIVES(CKR_CRYPTOKI_NOT_INITIALIZED, C_Finalize(NULL));
    CK_C_INITIALIZE_ARGS locks = {no_mutex, no_lock, no_lock};
    GIVES(CKR_ARGUMENTS_BAD, C_Initialize(&locks));
    locks.UnlockMutex = no_lock;
    GIVES(CKR_CANT_LOCK, C_Initialize(&locks));
    locks.flags = CKF_OS_LOCKING_OK;
    OK(C_Initialize(&locks));
    GIVES(CKR_CRYPTOKI_ALREADY_INITIALIZED, C_Initialize(NULL));
    GIVES(CKR_ARGUMENTS_BAD, C_Finalize(&info));
    GIVES(CKR_ARGUMENTS_BAD, C_GetInfo(NULL));
    OK(C_GetInfo(&info));
    CHECK(info.cryptokiVersion.minor == module->version.minor);
}

static void slots_and_sessions(void) {
    CK_SLOT_ID slots[64];
    CK_ULONG count;
    OK(C_GetSlotList(CK_TRUE, NULL, &count));
    size = 1;
    GIVES(CKR_BUFFER_TOO_SMALL, C_GetSlotList(CK_TRUE, slots, &size));
    CHECK(size == count && count >= 2 && count <= COUNT(slots));
    OK(C_GetSlotList(CK_TRUE, slots, &size));

    CK_TOKEN_INFO token;
    OK(C_GetTokenInfo(slots[0], &token));
    CHECK(!memcmp(token.label, "keys                            ", 32));
    CHECK(!(token.flags & CKF_LOGIN_REQUIRED));
    GIVES(CKR_SLOT_ID_INVALID, C_GetTokenInfo(count, &token));
    GIVES(CKR_MECHANISM_INVALID, C_GetMechanismInfo(slots[0], CKM_RSA_X_509, &(CK_MECHANISM_INFO){0}));
    GIVES(CKR_SESSION_PARALLEL_NOT_SUPPORTED, C_OpenSession(slots[0], 0, NULL, NULL, &session));

    CK_SESSION_INFO state;
    session = open_session(slots[0], 0);
    GIVES(CKR_USER_NOT_LOGGED_IN, C_Logout(session));
    OK(C_Login(session, CKU_USER, NULL, 0));
    GIVES(CKR_USER_ALREADY_LOGGED_IN, C_Login(session, CKU_USER, NULL, 0));
    OK(C_GetSessionInfo(session, &state));
    CHECK(state.state == CKS_RO_USER_FUNCTIONS);
    OK(C_CloseAllSessions(slots[0]));
    GIVES(CKR_SESSION_HANDLE_INVALID, C_CloseSession(session));
    session = open_session(slots[0], 0);
    OK(C_GetSessionInfo(session, &state));
    CHECK(state.state == CKS_RO_PUBLIC_SESSION);
}

static void searching(void) {
    rsa = find(session, CKO_PRIVATE_KEY, "rsa"), rsa_public = find(session, CKO_PUBLIC_KEY, "rsa");
    p256 = find(session, CKO_PRIVATE_KEY, "p256");
    CHECK(rsa && rsa_public && p256 && rsa != rsa_public && rsa == find(session, CKO_PRIVATE_KEY, "rsa"));
    CHECK(!find(session, CKO_PRIVATE_KEY, "rs") && !find(session, CKO_PRIVATE_KEY, "\xff"));
    CHECK(!find(session, CKO_CERTIFICATE, "rsa") && !find(session, CKO_PRIVATE_KEY, "edwards"));

    CK_OBJECT_HANDLE found[4];
    GIVES(CKR_OPERATION_NOT_INITIALIZED, C_FindObjects(session, found, 4, &size));
    OK(C_FindObjectsInit(session, NULL, 0));
    GIVES(CKR_OPERATION_ACTIVE, C_FindObjectsInit(session, NULL, 0));
    CK_ULONG batches[] = {4, 2, 0};
    for (size_t i = 0; i < COUNT(batches); i++) {
        OK(C_FindObjects(session, found, 4, &size));
        CHECK(size == batches[i]);
    }
    OK(C_FindObjectsFinal(session));
    GIVES(CKR_OPERATION_NOT_INITIALIZED, C_FindObjectsFinal(session));
}

static void attributes(void) {
    CK_BYTE short_buffer[2];
    CK_ATTRIBUTE mixed[] = {
        ATTRIBUTE(CKA_PRIVATE_EXPONENT, output), {CKA_MODULUS, NULL, 7}, ATTRIBUTE(CKA_EC_POINT, output),
        ATTRIBUTE(CKA_LABEL, short_buffer), ATTRIBUTE(CKA_LABEL, output),
    };
    GIVES(CKR_ATTRIBUTE_SENSITIVE, C_GetAttributeValue(session, rsa, mixed, COUNT(mixed)));
    CK_ULONG none = CK_UNAVAILABLE_INFORMATION, lengths[] = {none, 256, none, none, 3};
    for (size_t i = 0; i < COUNT(mixed); i++) CHECK(mixed[i].ulValueLen == lengths[i]);
    CHECK(!memcmp(output, "rsa", 3));

    GIVES(CKR_BUFFER_TOO_SMALL, C_GetAttributeValue(session, rsa, &(CK_ATTRIBUTE)ATTRIBUTE(CKA_LABEL, short_buffer), 1));
    GIVES(CKR_ATTRIBUTE_TYPE_INVALID, C_GetAttributeValue(session, rsa, &(CK_ATTRIBUTE){CKA_EC_POINT}, 1));
    GIVES(CKR_ATTRIBUTE_SENSITIVE, C_GetAttributeValue(session, p256, &(CK_ATTRIBUTE){CKA_VALUE}, 1));
    GIVES(CKR_OBJECT_HANDLE_INVALID, C_GetAttributeValue(session, CK_INVALID_HANDLE, mixed, 1));
    CK_BBOOL yes = CK_TRUE;
    GIVES(CKR_ACTION_PROHIBITED, C_SetAttributeValue(session, rsa, &(CK_ATTRIBUTE)ATTRIBUTE(CKA_EXTRACTABLE, yes), 1));
    GIVES(CKR_SESSION_READ_ONLY, C_DestroyObject(session, rsa));
}

static void the_life_of_an_operation(void) {
    GIVES(CKR_OPERATION_NOT_INITIALIZED, C_Sign(session, digest, 32, output, &size));
    GIVES(CKR_MECHANISM_INVALID, C_SignInit(session, PLAIN(CKM_SHA256), rsa));
    GIVES(CKR_KEY_TYPE_INCONSISTENT, C_SignInit(session, PLAIN(CKM_ECDSA), rsa));
    GIVES(CKR_KEY_HANDLE_INVALID, C_SignInit(session, PLAIN(CKM_ECDSA), 1 << 30));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_SignInit(session, PLAIN(CKM_RSA_PKCS), rsa_public));

    /* Neither a query nor a short buffer ends it, or counts the data twice. */
    OK(C_SignInit(session, PLAIN(CKM_SHA256_RSA_PKCS), rsa));
    GIVES(CKR_OPERATION_ACTIVE, C_SignInit(session, PLAIN(CKM_RSA_PKCS), rsa));
    OK(C_Sign(session, digest, 32, NULL, &size));
    CHECK(size-- == 256);
    GIVES(CKR_BUFFER_TOO_SMALL, C_Sign(session, digest, 32, output, &size));
    CHECK(size == 256);
    OK(C_Sign(session, digest, 32, output, &size));
    GIVES(CKR_OPERATION_NOT_INITIALIZED, C_SignFinal(session, output, &size));
    EVP_MD_CTX *judge = EVP_MD_CTX_new();
    CHECK(EVP_DigestVerifyInit(judge, NULL, EVP_sha256(), NULL, public_key(session, rsa)) == 1);
    CHECK(EVP_DigestVerify(judge, output, size, digest, 32) == 1);

    OK(C_SignInit(session, PLAIN(CKM_SHA256_RSA_PKCS), rsa));
    OK(C_SignUpdate(session, digest, 5));
    OK(C_SignUpdate(session, NULL, 0));
    OK(C_SignUpdate(session, digest + 5, 27));
    OK(C_SignFinal(session, NULL, &size));
    OK(C_SignFinal(session, output + 256, &size));
    CHECK(!memcmp(output, output + 256, 256));

    /* Any other error does end it. */
    OK(C_SignInit(session, PLAIN(CKM_RSA_PKCS), rsa));
    GIVES(CKR_DATA_LEN_RANGE, C_Sign(session, output, 246, output, &size));
    OK(C_SignInit(session, PLAIN(CKM_RSA_PKCS), rsa));
    GIVES(CKR_ARGUMENTS_BAD, C_Sign(session, NULL, 32, output, &size));

    /* The result may replace the input. */
    CK_BYTE in_place[256] = {0}, zeros[245] = {0};
    OK(C_SignInit(session, PLAIN(CKM_RSA_PKCS), rsa));
    OK(C_Sign(session, in_place, 245, in_place, &size));
    OK(C_VerifyInit(session, PLAIN(CKM_RSA_PKCS), rsa_public));
    OK(C_Verify(session, zeros, 245, in_place, 256));
    OK(C_VerifyInit(session, PLAIN(CKM_RSA_PKCS), rsa_public));
    GIVES(CKR_SIGNATURE_INVALID, C_Verify(session, zeros, 244, in_place, 256));
    OK(C_VerifyInit(session, PLAIN(CKM_RSA_PKCS), rsa_public));
    GIVES(CKR_SIGNATURE_LEN_RANGE, C_Verify(session, zeros, 245, in_place, 255));
}

/* One signature in 128 has a number that begins with a zero, and must keep it. */
static void ecdsa_has_a_fixed_width(char *label, CK_ULONG width) {
    CK_OBJECT_HANDLE key = find(session, CKO_PRIVATE_KEY, label);
    do {
        OK(C_SignInit(session, PLAIN(CKM_ECDSA), key));
        size = sizeof output;
        OK(C_Sign(session, digest, 32, output, &size));
        CHECK(size == 2 * width);
    } while (output[0] && output[width]);
    CHECK(ecdsa_holds(public_key(session, key), digest, output, size));
    OK(C_VerifyInit(session, PLAIN(CKM_ECDSA), find(session, CKO_PUBLIC_KEY, label)));
    OK(C_Verify(session, digest, 32, output, size));

    /* Of a longer input, only the start counts. */
    CK_BYTE longer[200];
    for (size_t i = 0; i < sizeof longer; i++) longer[i] = i + 1;
    OK(C_SignInit(session, PLAIN(CKM_ECDSA), key));
    OK(C_Sign(session, longer, sizeof longer, output, &size));
    OK(C_VerifyInit(session, PLAIN(CKM_ECDSA), find(session, CKO_PUBLIC_KEY, label)));
    OK(C_Verify(session, longer, sizeof longer, output, size));
}

static int pss_holds(int salt) {
    EVP_PKEY_CTX *judge = EVP_PKEY_CTX_new(public_key(session, rsa), NULL);
    CHECK(EVP_PKEY_verify_init(judge) == 1 && EVP_PKEY_CTX_set_rsa_padding(judge, RSA_PKCS1_PSS_PADDING) == 1);
    CHECK(EVP_PKEY_CTX_set_signature_md(judge, EVP_sha256()) == 1);
    CHECK(EVP_PKEY_CTX_set_rsa_pss_saltlen(judge, salt) == 1);
    return EVP_PKEY_verify(judge, output, 256, digest, 32) == 1;
}

static void pss_takes_the_salt_length_given(void) {
    CK_RSA_PKCS_PSS_PARAMS pss = {CKM_SHA256, CKG_MGF1_SHA256};
    int salts[] = {0, 20, 32, 222};
    for (size_t i = 0; i < COUNT(salts); i++) {
        pss.sLen = salts[i];
        OK(C_SignInit(session, WITH(CKM_RSA_PKCS_PSS, pss), rsa));
        OK(C_Sign(session, digest, 32, output, &(CK_ULONG){256}));
        CHECK(pss_holds(salts[i]) && !pss_holds(21));
        OK(C_VerifyInit(session, WITH(CKM_RSA_PKCS_PSS, pss), rsa_public));
        OK(C_Verify(session, digest, 32, output, 256));
    }
    OK(C_SignInit(session, WITH(CKM_RSA_PKCS_PSS, pss), rsa));
    GIVES(CKR_DATA_LEN_RANGE, C_Sign(session, digest, 31, output, &(CK_ULONG){256}));
    GIVES(CKR_MECHANISM_PARAM_INVALID, C_SignInit(session, WITH(CKM_SHA1_RSA_PKCS_PSS, pss), rsa));
    GIVES(CKR_MECHANISM_PARAM_INVALID, C_SignInit(session, PLAIN(CKM_RSA_PKCS_PSS), rsa));
    GIVES(CKR_MECHANISM_PARAM_INVALID, C_SignInit(session, WITH(CKM_RSA_PKCS_PSS, pss.sLen), rsa));
    pss.sLen = 223;
    GIVES(CKR_MECHANISM_PARAM_INVALID, C_SignInit(session, WITH(CKM_RSA_PKCS_PSS, pss), rsa));
    pss.sLen = -1;
    GIVES(CKR_MECHANISM_PARAM_INVALID, C_SignInit(session, WITH(CKM_RSA_PKCS_PSS, pss), rsa));
}

static void decrypting(void) {
    CK_RSA_PKCS_OAEP_PARAMS oaep = {CKM_SHA256, CKG_MGF1_SHA1, CKZ_DATA_SPECIFIED, "label", 5};
    CK_BYTE sealed[256];
    OK(C_EncryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), rsa_public));
    OK(C_Encrypt(session, digest, 32, sealed, &(CK_ULONG){256}));

    OK(C_DecryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), rsa));
    OK(C_Decrypt(session, sealed, 256, NULL, &size));
    CHECK(size >= 32);
    size = 31;
    GIVES(CKR_BUFFER_TOO_SMALL, C_Decrypt(session, sealed, 256, output, &size));
    CHECK(size == 32);
    OK(C_Decrypt(session, sealed, 256, output, &size));
    CHECK(size == 32 && !memcmp(output, digest, 32));

    OK(C_DecryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), rsa));
    GIVES(CKR_ENCRYPTED_DATA_LEN_RANGE, C_Decrypt(session, sealed, 255, output, &size));
    oaep.pSourceData = "other";
    OK(C_DecryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), rsa));
    GIVES(CKR_ENCRYPTED_DATA_INVALID, C_Decrypt(session, sealed, 256, output, &size));
    GIVES(CKR_MECHANISM_INVALID, C_DecryptInit(session, PLAIN(CKM_RSA_PKCS), rsa));
}

static void ed25519_signs_whole_messages(void) {
    static CK_BYTE message[(1 << 20) + 1];
    CK_SESSION_HANDLE second = open_session(1, 0);
    CK_OBJECT_HANDLE key = find(second, CKO_PRIVATE_KEY, "edwards");
    GIVES(CKR_KEY_HANDLE_INVALID, C_SignInit(session, PLAIN(CKM_EDDSA), key));
    for (CK_ULONG length = 0; length < sizeof message; length += 1 << 20) {
        OK(C_SignInit(second, PLAIN(CKM_EDDSA), key));
        OK(C_Sign(second, message, length, output, &(CK_ULONG){64}));
        EVP_MD_CTX *judge = EVP_MD_CTX_new();
        CHECK(EVP_DigestVerifyInit(judge, NULL, NULL, NULL, public_key(second, key)) == 1);
        CHECK(EVP_DigestVerify(judge, output, 64, message, length) == 1);
    }
    OK(C_SignInit(second, PLAIN(CKM_EDDSA), key));
    GIVES(CKR_DATA_LEN_RANGE, C_Sign(second, message, sizeof message, output, &(CK_ULONG){64}));
}

static void finalizing(void) {
    OK(C_Finalize(NULL));
    GIVES(CKR_CRYPTOKI_NOT_INITIALIZED, C_SignInit(session, PLAIN(CKM_ECDSA), p256));
    OK(C_Initialize(NULL));
    GIVES(CKR_SESSION_HANDLE_INVALID, C_SignInit(session, PLAIN(CKM_ECDSA), p256));
    session = open_session(0, 0);
    CHECK(sign(session, find(session, CKO_PRIVATE_KEY, "p256"), digest, output) == CKR_OK);
}

int main(void) {
    load();
    initializing();
    slots_and_sessions();
    searching();
    attributes();
    the_life_of_an_operation();
    ecdsa_has_a_fixed_width("p256", 32);
    ecdsa_has_a_fixed_width("p384", 48);
    pss_takes_the_salt_length_given();
    decrypting();
    ed25519_signs_whole_messages();
    finalizing();
    puts("passed");
}
