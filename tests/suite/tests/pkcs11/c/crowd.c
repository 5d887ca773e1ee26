/* More keys than one page of a listing holds: program MAKER
 *
 * The maker generates and lists them. The token that `start` left looks for one by label and by id.
 */

#include "support.h"

enum { KEYS = 260 };

int main(int count, char **pins) {
    CK_BYTE p256[] = {6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7};
    CK_OBJECT_CLASS class = CKO_PRIVATE_KEY;
    CK_ATTRIBUTE curve = ATTRIBUTE(CKA_EC_PARAMS, p256), private = ATTRIBUTE(CKA_CLASS, class);
    CK_OBJECT_HANDLE public, made[KEYS], found[KEYS + 1];
    CK_ULONG size;
    load();
    OK(C_Initialize(NULL));
    CK_SESSION_HANDLE session = open_session(0, CKF_RW_SESSION);

    OK(C_Login(session, CKU_USER, (CK_BYTE *)pins[1], strlen(pins[1])));
    for (int i = 0; i < KEYS; i++) {
        char name[16];
        sprintf(name, "key%03d", i);
        CK_ATTRIBUTE names[] = {TEXT(CKA_LABEL, name), TEXT(CKA_ID, name + 3)};
        OK(C_GenerateKeyPair(session, PLAIN(CKM_EC_KEY_PAIR_GEN), &curve, 1, names, 2, &public, &made[i]));
    }
    OK(C_FindObjectsInit(session, &private, 1));
    OK(C_FindObjects(session, found, COUNT(found), &size));
    OK(C_FindObjectsFinal(session));
    CHECK(size == KEYS && !memcmp(found, made, sizeof made));
    OK(C_Logout(session));

    CK_ATTRIBUTE by_id[] = {private, TEXT(CKA_ID, "259")};
    CHECK(find(session, CKO_PRIVATE_KEY, "key258") == made[258]);
    CHECK(search(session, by_id, 2) == made[259]);
    puts("passed");
}
