/* SQLite and LMDB. Each `add` commits so many rows, one by one, and each `count` checks them all. */
#include "check.h"
#include <lmdb.h>
#include <sqlite3.h>

#define SQL(text) CHECK(sqlite3_exec(base, text, NULL, NULL, NULL) == SQLITE_OK)
#define LMDB(operation) CHECK((errno = (operation)) == 0)

static long ask(sqlite3 *base, const char *question) {
    sqlite3_stmt *statement;
    sqlite3_prepare_v2(base, question, -1, &statement, NULL);
    long answer = sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : -1;
    sqlite3_finalize(statement);
    return answer;
}

/* No database is closed after an `add`, so that the next boot has to recover it. */
DONJON_FUNCTION(sqlite_add) {
    sqlite3 *base;
    CHECK(sqlite3_open(TEXT(0), &base) == SQLITE_OK);
    SQL(sqlite3_mprintf("pragma journal_mode = %s; pragma mmap_size = 1000000", TEXT(0)));
    SQL("create table if not exists rows (body); create index if not exists bodies on rows (body)");
    for (int count = NUMBER(1); count--;) SQL("insert into rows values (randomblob(3000))");
    SQL("begin; delete from rows; rollback; vacuum");
    return 0;
}

DONJON_FUNCTION(sqlite_count) {
    sqlite3 *base;
    CHECK(sqlite3_open(TEXT(0), &base) == SQLITE_OK);
    CHECK(ask(base, "select integrity_check = 'ok' from pragma_integrity_check") == 1);
    long count = ask(base, "select count(*) from rows where length(body) = 3000");
    CHECK(sqlite3_close(base) == SQLITE_OK);
    return donjon_return_int(call, count);
}

/* The arguments are a name, whether to write through the map, its megabytes, and the rows to add. */
DONJON_FUNCTION(lmdb_add_and_count) {
    MDB_env *base;
    MDB_txn *transaction;
    MDB_dbi table;
    MDB_stat counted;
    long row[400];
    LMDB(mdb_env_create(&base));
    LMDB(mdb_env_set_mapsize(base, NUMBER(2) << 20));
    LMDB(mdb_env_open(base, TEXT(0), MDB_NOSUBDIR | (NUMBER(1) ? MDB_WRITEMAP : 0), 0600));
    for (int left = NUMBER(3);; left--) {
        LMDB(mdb_txn_begin(base, NULL, 0, &transaction));
        LMDB(mdb_dbi_open(transaction, NULL, 0, &table));
        LMDB(mdb_stat(transaction, table, &counted));
        if (!left) break;
        for (int at = 0; at < 400; at++) row[at] = counted.ms_entries + at;
        LMDB(mdb_put(transaction, table, &(MDB_val){8, row}, &(MDB_val){sizeof row, row}, 0));
        LMDB(mdb_txn_commit(transaction));
    }
    for (long key = 0; key < counted.ms_entries; key++) {
        MDB_val found;
        for (int at = 0; at < 400; at++) row[at] = key + at;
        LMDB(mdb_get(transaction, table, &(MDB_val){8, &key}, &found));
        CHECK(found.mv_size == sizeof row && memcmp(found.mv_data, row, sizeof row) == 0);
    }
    mdb_txn_abort(transaction);
    return donjon_return_int(call, counted.ms_entries);
}
