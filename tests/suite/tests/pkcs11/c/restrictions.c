/* Makes keys from templates that restrict them: program MAKER */

#include "support.h"

static CK_SESSION_HANDLE session;
static CK_OBJECT_HANDLE public, private;
static CK_BYTE p256[] = {6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7};
static CK_BBOOL yes = CK_TRUE, no = CK_FALSE;
static CK_ULONG bits = 2048;
static CK_ATTRIBUTE rsa = ATTRIBUTE(CKA_MODULUS_BITS, bits), ec = ATTRIBUTE(CKA_EC_PARAMS, p256);
static CK_ATTRIBUTE nothing = ATTRIBUTE(CKA_TOKEN, yes);
static CK_RSA_PKCS_OAEP_PARAMS oaep = {CKM_SHA256, CKG_MGF1_SHA256};

static CK_RV generate(char *label, CK_ATTRIBUTE type, CK_ATTRIBUTE of_public, CK_ATTRIBUTE of_private) {
    CK_MECHANISM generator = {type.type == CKA_EC_PARAMS ? CKM_EC_KEY_PAIR_GEN : CKM_RSA_PKCS_KEY_PAIR_GEN};
    CK_ATTRIBUTE first[] = {type, of_public}, second[] = {TEXT(CKA_LABEL, label), of_private};
    return module->C_GenerateKeyPair(session, &generator, first, 2, second, 2, &public, &private);
}

static CK_BBOOL flag(CK_OBJECT_HANDLE object, CK_ATTRIBUTE_TYPE type) {
    CK_BBOOL value;
    OK(C_GetAttributeValue(session, object, &(CK_ATTRIBUTE)ATTRIBUTE(type, value), 1));
    return value;
}

static void uses_are_kept(void) {
    CK_ATTRIBUTE no_encrypt = ATTRIBUTE(CKA_ENCRYPT, no), no_decrypt = ATTRIBUTE(CKA_DECRYPT, no);
    CHECK(generate("signs", rsa, no_encrypt, no_decrypt) == CKR_OK);
    CHECK(flag(private, CKA_SIGN) && !flag(private, CKA_DECRYPT) && !flag(public, CKA_ENCRYPT));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_DecryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), private));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_EncryptInit(session, WITH(CKM_RSA_PKCS_OAEP, oaep), public));

    CK_ATTRIBUTE no_verify = ATTRIBUTE(CKA_VERIFY, no), no_sign = ATTRIBUTE(CKA_SIGN, no);
    CHECK(generate("decrypts", rsa, no_verify, no_sign) == CKR_OK);
    CHECK(!flag(private, CKA_SIGN) && flag(private, CKA_DECRYPT) && !flag(public, CKA_VERIFY));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_SignInit(session, PLAIN(CKM_RSA_PKCS), private));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_VerifyInit(session, PLAIN(CKM_RSA_PKCS), public));

    CK_OBJECT_CLASS class = CKO_PRIVATE_KEY;
    CK_KEY_TYPE type = CKK_EC;
    CK_ATTRIBUTE key[] = {
        ATTRIBUTE(CKA_CLASS, class), ATTRIBUTE(CKA_KEY_TYPE, type), ec, ATTRIBUTE(CKA_VALUE, digest),
        TEXT(CKA_LABEL, "imported"), no_sign,
    };
    OK(C_CreateObject(session, key, COUNT(key), &private));
    GIVES(CKR_KEY_FUNCTION_NOT_PERMITTED, C_SignInit(session, PLAIN(CKM_ECDSA), private));
}

static void mechanisms_are_kept(void) {
    CK_MECHANISM_TYPE listed[] = {CKM_SHA256_RSA_PKCS, CKM_RSA_X_509}, found[32];
    CHECK(generate("sha256", rsa, nothing, (CK_ATTRIBUTE)ATTRIBUTE(CKA_ALLOWED_MECHANISMS, listed)) == CKR_OK);
    CK_ATTRIBUTE allowed = ATTRIBUTE(CKA_ALLOWED_MECHANISMS, found);
    OK(C_GetAttributeValue(session, private, &allowed, 1));
    CHECK(allowed.ulValueLen == sizeof(*found) && *found == CKM_SHA256_RSA_PKCS);
    GIVES(CKR_MECHANISM_INVALID, C_SignInit(session, PLAIN(CKM_RSA_PKCS), private));
    OK(C_SignInit(session, PLAIN(CKM_SHA256_RSA_PKCS), private));
    OK(C_Sign(session, digest, 32, (CK_BYTE[256]){0}, &(CK_ULONG){256}));
}

static void what_cannot_be_kept_is_refused(void) {
    CK_MECHANISM_TYPE foreign = CKM_RSA_PKCS, own = CKM_ECDSA;
    CK_ATTRIBUTE refused[] = {
        ATTRIBUTE(CKA_ALWAYS_AUTHENTICATE, yes), ATTRIBUTE(CKA_DESTROYABLE, no), TEXT(CKA_END_DATE, "20200101"),
        TEXT(CKA_START_DATE, "20990101"), ATTRIBUTE(CKA_ALLOWED_MECHANISMS, foreign),
    };
    for (size_t i = 0; i < COUNT(refused); i++) {
        CHECK(generate("refused", ec, nothing, refused[i]) == CKR_ATTRIBUTE_VALUE_INVALID);
    }
    CK_ATTRIBUTE of_public = ATTRIBUTE(CKA_ALLOWED_MECHANISMS, own), second = TEXT(CKA_LABEL, "other");
    CHECK(generate("refused", ec, of_public, nothing) == CKR_TEMPLATE_INCONSISTENT);
    CHECK(generate("refused", ec, nothing, second) == CKR_TEMPLATE_INCONSISTENT);
    CHECK(!find(session, CKO_PRIVATE_KEY, "refused"));
}

int main(int count, char **pins) {
    load();
    OK(C_Initialize(NULL));
    session = open_session(0, CKF_RW_SESSION);
    OK(C_Login(session, CKU_USER, (CK_BYTE *)pins[1], strlen(pins[1])));
    uses_are_kept();
    mechanisms_are_kept();
    what_cannot_be_kept_is_refused();
    puts("passed");
}
